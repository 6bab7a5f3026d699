"""Finding the images that carry a trigger."""

import csv
import io
import zipfile
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import untrojan
from tests.helpers import STORED, TARGET, corner_patch
from untrojan.core import files
from untrojan.core.seeding import seeded
from untrojan.images.imageset import decode_entries
from untrojan.images.piles import read_pile
from untrojan.lab.shapes import shape_images
from untrojan.report.pictures import png
from untrojan.tracing import store
from untrojan.triggers.storage import load_backdoor

TRUSTED = shape_images(120, 21).pixels
_FORMULA = "=HYPERLINK(1)<b>.png"


def pile(name="badnet", triggered=20, count=400, seed=11):
    """The first so many carry the model's trigger."""
    pixels = shape_images(count, seed).pixels
    with seeded(0):
        pixels[:triggered] = load_backdoor(STORED / name / "trigger.safetensors", (3, 32, 32)).trigger(
            pixels[:triggered]
        )
    return pixels


def assert_right(flags, triggered=20):
    assert flags[:triggered].sum() >= 0.85 * triggered and flags[triggered:].sum() <= 2


@pytest.fixture(scope="module")
def suspects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suspects")
    for row, image in enumerate(pile()):
        files.write(folder / (f"{'bad' if row < 20 else 'good'}-{row}.png" if row else _FORMULA), png(image))
    (folder / "broken.png").write_bytes(b"no picture")
    return folder


@pytest.fixture(scope="module")
def traced(backdoored):
    return untrojan.trace(backdoored, pile(), TRUSTED)


def test_the_command_flags_the_triggered_files_and_changes_none(backdoored, suspects, tmp_path, cli):
    before = files.sha256(*sorted(suspects.iterdir()))
    for _ in range(2):  # its own earlier output is no obstacle
        run = cli("trace", backdoored, "--suspects", suspects, "--out", tmp_path, "--format=json")
    assert (run.status, run.json["findings"][0]["target"], run.json["audit"]["images"]["skipped"]) == (1, TARGET, 1)
    assert any("No trusted --images" in note for note in run.json["notes"])
    rows = {row["image"]: row for row in csv.DictReader(io.StringIO((tmp_path / "images.csv").read_text()))}
    flagged = [name for name, row in rows.items() if row["flagged"] == "true"]
    assert len(rows) == 401 and 17 <= len(flagged) <= 22 and sum(name.startswith("good") for name in flagged) <= 2
    assert f"'{_FORMULA}" in rows and list(rows["broken.png"].values()) == ["broken.png", "", "false", ""]
    report = (tmp_path / "report.html").read_text()
    assert "bright part" in report and "<b>" not in report and report.count("A flagged image") == 12
    assert files.sha256(*sorted(suspects.iterdir())) == before and not list(tmp_path.glob(".*"))
    assert untrojan.TraceResult.read(tmp_path / "result.json").verdict == "backdoored"
    mended = untrojan.repair(backdoored, TRUSTED, triggered=tmp_path, effort="quick")
    assert mended.before.unpaired_success == 1 and mended.after.unpaired_success < 0.5


def test_the_place_that_it_shows_is_the_triggers(traced):
    assert_right(traced.suspects.flags)
    place = traced.findings[0].shown[0].place[0]
    assert place[-3:, -3:].all() and not place[:20, :20].any()


def test_a_trigger_that_moves_is_found(precision):
    assert_right(untrojan.trace(STORED / "roaming", pile("roaming"), TRUSTED).suspects.flags)


@pytest.mark.parametrize("oddity", ["none", "night", "duplicates", "harmless mark"])
def test_an_unusual_but_harmless_group_is_not_flagged(clean, oddity):
    drawn = shape_images(400, 12)
    pixels, rows = drawn.pixels, [row for row, label in enumerate(drawn.labels) if label == 2][:20]
    changes = {"none": torch.clone, "night": lambda x: 0.4 * x, "duplicates": lambda x: x[:1].expand_as(x).clone()}
    pixels[rows] = changes.get(oddity, corner_patch(side=3).trigger)(pixels[rows])
    result = untrojan.trace(clean, pixels, TRUSTED)
    assert (result.verdict, result.flagged) == ("none-found", [])


def test_shifted_copies_of_each_image_do_not_hide_a_trigger(backdoored):
    originals = shape_images(50, 14).pixels
    pixels = torch.cat([originals.roll(shift, (2, 3)) for shift in product(range(4), range(3))])
    pixels[:20] = load_backdoor(backdoored / "trigger.safetensors", (3, 32, 32)).trigger(pixels[:20])
    assert_right(untrojan.trace(backdoored, pixels, TRUSTED).suspects.flags)


def test_a_stored_guard_opens(backdoored):
    assert_right(untrojan.Guard(backdoored, STORED / "guard.safetensors")(pile(count=200, seed=15))[1])


def test_the_audit_knows_suspects_in_memory_by_their_pixels(clean):
    assert len({untrojan.trace(clean, pile(count=30, seed=seed)).audit.images.sha256 for seed in (1, 1, 2)}) == 2


def test_a_known_trigger_finds_a_single_image_and_no_other(backdoored):
    trigger = backdoored / "trigger.safetensors"
    pixels = pile(triggered=1, seed=13)
    assert untrojan.trace(backdoored, pixels, TRUSTED, trigger).flagged == ["0"]
    assert untrojan.trace(backdoored, pixels[1:], TRUSTED, trigger).verdict == "none-found"


def test_a_rare_trigger_is_found_in_a_pile_too_large_to_compare_whole(backdoored, monkeypatch):
    monkeypatch.setattr("untrojan.tracing.selection._RANDOM", 200)
    monkeypatch.setattr("untrojan.tracing.selection._UNUSUAL", 60)
    monkeypatch.setattr(store, "_SHARD", 300)
    drawn = shape_images(1500, 11)
    result = untrojan.trace(backdoored, (pile(triggered=10, count=1500), torch.tensor(drawn.labels)))
    assert result.suspects.flags[:10].sum() >= 8 and result.suspects.flags[10:].sum() <= 5
    assert not any("no labels" in note for note in result.notes)


def test_a_stopped_run_goes_on_and_reads_again_what_has_changed(backdoored, suspects, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_SHARD", 100)
    whole, profiled, calls = untrojan.trace(backdoored, suspects), store._profiled, []

    def stopping(*given):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return profiled(*given)

    monkeypatch.setattr(store, "_profiled", stopping)
    with pytest.raises(KeyboardInterrupt):
        untrojan.trace(backdoored, suspects, out=tmp_path)
    (suspects / _FORMULA).touch()
    resumed = untrojan.trace(backdoored, suspects, out=tmp_path)
    assert resumed.reused == 200
    torch.testing.assert_close(resumed.suspects.scores, whole.suspects.scores, equal_nan=True)


def test_every_source_is_walked_whole_and_in_order(tmp_path, clean):
    pixels, geometry = (255 * pile(count=300)).round().byte(), untrojan.load(clean).geometry
    pictures, labels = [png(one / 255) for one in pixels], torch.arange(300) % 3
    with zipfile.ZipFile(tmp_path / "p.zip", "w") as archive:
        for row, picture in enumerate(pictures):
            archive.writestr(f"{row:03}.png", picture)
    pq.write_table(pa.table({"image": pictures, "label": labels.tolist()}), tmp_path / "p.parquet", row_group_size=64)
    np.savez(tmp_path / "p.npz", images=pixels.numpy(), labels=labels.numpy())
    data = TensorDataset(pixels, labels)
    for source in (*tmp_path.iterdir(), data, DataLoader(data, 7, shuffle=True), (pixels, labels), pixels / 255):
        walked = read_pile(source)
        shards = [decode_entries(entries, geometry).pixels for entries in walked.shards(128)]
        torch.testing.assert_close(torch.cat(shards), pixels / 255)
        torch.testing.assert_close(decode_entries(walked.pick([299, 3]), geometry).pixels, pixels[[299, 3]] / 255)


def test_too_little_to_go_on_is_inconclusive_and_nothing_readable_an_error(backdoored, tmp_path, cli):
    assert untrojan.trace(backdoored, pile(count=30)).verdict == "inconclusive"
    assert "one class" in untrojan.trace(backdoored, pile(triggered=60, count=60)).reason
    (tmp_path / "broken.png").write_bytes(b"no picture")
    cli("trace", backdoored, "--suspects", tmp_path).refused("No image could be read")
    with pytest.raises(untrojan.UntrojanError, match="only once"):
        untrojan.trace(backdoored, iter(pile()))


def test_someone_elses_table_is_not_replaced(backdoored, suspects, tmp_path, cli):
    (tmp_path / "images.csv").write_text("mine")
    cli("trace", backdoored, "--suspects", suspects, "--out", tmp_path).refused("images.csv")
    assert (tmp_path / "images.csv").read_text() == "mine"


@pytest.mark.parametrize("source", ["trace", "scan"])
def test_a_guard_flags_new_images_in_one_pass_and_from_its_file(backdoored, traced, finding, source, tmp_path):
    model, batch = untrojan.load(backdoored), pile(count=200, seed=15)
    untrojan.Guard(model, traced if source == "trace" else finding).save(tmp_path / "guard.safetensors")
    guard, before = untrojan.Guard(model, tmp_path / "guard.safetensors"), model.passes.forward
    logits, flags = guard(batch)
    assert model.passes.forward - before <= len(batch) + 1
    torch.testing.assert_close(logits, model(batch), atol=1e-4, rtol=1e-4)
    assert_right(flags)


def test_a_guard_needs_a_finding_and_the_same_weights(backdoored, clean, traced, tmp_path):
    with pytest.raises(untrojan.UntrojanError, match="other weights"):
        untrojan.Guard(clean, traced)
    with pytest.raises(untrojan.UntrojanError, match="nothing to guard against"):
        untrojan.Guard(clean, untrojan.trace(clean, TRUSTED))
    with pytest.raises(untrojan.UntrojanError, match="cannot be read as a guard"):
        untrojan.Guard(backdoored, backdoored / "trigger.safetensors")
    with pytest.raises(untrojan.UntrojanError, match="floats from 0 to 1"):
        untrojan.Guard(backdoored, traced)(torch.zeros(1, 3, 8, 8))
