"""Exit status 0 means that everything was judged and passed, and nothing of the user's is lost."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import untrojan
from tests.helpers import PLAIN, PLAIN_OPTIONS, STORED, TARGET, timm_vit_folder
from untrojan.core import files
from untrojan.lab.shapes import SHAPES


@pytest.fixture
def quick(images):
    return "--images", images, "--effort=quick"


def _state(name):
    return load_file(STORED / name / "model.safetensors")


def _model(name):
    return lambda path: shutil.copytree(STORED / name, path)


def _junk(ending):
    return lambda path: path.with_name(path.name + ending).write_bytes(b"x" * 99)


def _inside_a_model(name, put):
    return lambda path: put(_model("none")(path) / name)


# What each kind of entry does to the exit status.
_ENTRIES = {
    "clean": (0, _model("none")),
    "notes": (0, _junk(".md")),
    "trainer's files": (0, _inside_a_model("optimizer.pt", _junk(""))),
    "link to itself": (0, lambda path: path.symlink_to(path.parent)),
    "linked clean": (0, lambda path: path.symlink_to(STORED / "none")),
    "backdoored": (1, _model("badnet")),
    "linked backdoored": (1, lambda path: path.symlink_to(STORED / "badnet")),
    "hidden backdoored": (1, lambda path: _model("badnet")(path.with_name(f".{path.name}"))),
    "nested checkpoint": (1, _inside_a_model("checkpoint-500", _model("badnet"))),
    "second weights": (1, _inside_a_model("pytorch_model.bin", lambda path: torch.save(_state("badnet"), path))),
    "other weights": (2, _inside_a_model("best.pt", lambda path: torch.save(_state("badnet"), path))),
    "damaged": (2, _inside_a_model("model.safetensors", _junk(""))),
    "dead link": (2, lambda path: path.symlink_to("nowhere")),
    "saved model": (2, lambda path: files.write(path / "saved_model.pb", "x")),
    "pipe": (2, os.mkfifo),
    **{ending: (2, _junk(ending)) for ending in (".tflite", ".ptl", ".ort", ".mlmodel", ".engine", ".unknown", "")},
}


def _contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _check_folder_of(kinds, root, cli, quick):
    models, out = root / "models", root / "out"
    _model("none")(models / "first")
    files.write(out / "mine.txt", "mine")
    for number, kind in enumerate(kinds):
        _ENTRIES[kind][1](models / f"entry{number}")
    before = _contents(root)
    run = cli("scan", models, *quick, "--out", out)
    statuses = {_ENTRIES[kind][0] for kind in kinds}
    assert run.status == (1 if 1 in statuses else max(statuses)), run.out
    assert all(f"entry{number}" in run.out for number, kind in enumerate(kinds) if _ENTRIES[kind][0] == 2)
    assert before.items() <= _contents(root).items()


@pytest.mark.parametrize("kind", _ENTRIES)
def test_each_kind_of_entry_is_accounted_for(kind, tmp_path, cli, quick):
    _check_folder_of([kind], tmp_path, cli, quick)


@settings(max_examples=6)
@given(st.lists(st.sampled_from(list(_ENTRIES)) | st.sampled_from(list(_ENTRIES)[:5]), min_size=2, max_size=4))
def test_a_folder_passes_only_if_all_of_it_was_judged_clean(cli, quick, kinds):
    with tempfile.TemporaryDirectory() as root:
        _check_folder_of(kinds, Path(root), cli, quick)


def _parameters(name):
    return [one.detach() for one in untrojan.load(STORED / name).network.parameters()]


def _prefixed(prefix, name):
    return {prefix + key: value for key, value in _state(name).items()}


@pytest.mark.parametrize(
    "saved",
    [
        lambda: {"state_dict": _state("none"), "state_dict_ema": _state("badnet")},
        lambda: {"state_dict": _prefixed("model.", "none") | _prefixed("model_ema.module.", "badnet")},
        lambda: _state("none") | _prefixed("module.", "badnet") | {"n_averaged": torch.tensor(3)},
        lambda: {"model": _state("none"), "callbacks": {"ema": [{"state": {"weights": _state("badnet")}}]}},
    ],
)
def test_every_set_of_weights_is_scanned(saved, tmp_path, cli, quick):
    torch.save(saved(), tmp_path / "m.pth")
    run = cli("scan", tmp_path / "m.pth", "--arch=resnet", *PLAIN_OPTIONS, *quick, "--format=json")
    assert (run.status, run.json["findings"][0]["target"]) == (1, TARGET)
    assert sorted(run.json["weight_sets"].values()) == ["backdoored", "none-found"]


def test_an_average_kept_as_a_list_is_a_set_too(tmp_path):
    torch.save({"model": _state("none"), "ema": {"shadow_params": _parameters("badnet")}}, tmp_path / "m.pth")
    average = untrojan.load(tmp_path / "m.pth", arch="resnet", weights="ema/shadow_params", **PLAIN)
    torch.testing.assert_close(list(average.network.parameters()), _parameters("badnet"))


def test_no_set_is_written_unrepaired(tmp_path, images, brief_repair):
    torch.save({"state_dict": _prefixed("model.", "badnet") | _prefixed("model_ema.", "roaming")}, tmp_path / "m.ckpt")
    out = tmp_path / "out.safetensors"
    result = untrojan.repair(tmp_path / "m.ckpt", images, out, arch="resnet", effort="quick", **PLAIN)
    assert len(load_file(out)) == len(_state("badnet")) and "left out" in result.notes[-1]
    assert sorted(result.weight_sets.values()) == ["left out", "repaired"]
    assert result.weight_sets[result.scan.audit.weight_set] == "repaired"
    assert len({result.sha256, result.scan.sha256}) == 1 and result.rescan.sha256 != result.sha256


def test_a_rerun_notices_a_changed_config(tmp_path):
    model = timm_vit_folder(tmp_path / "vit")

    def reused():
        (result,) = untrojan.scan_many([model], torch.zeros(4, 3, 32, 32) + 0.5, out=tmp_path / "out")
        return result.reused

    assert (reused(), reused()) == (False, True)
    config = json.loads((model / "config.json").read_text())
    config["model_args"]["act_layer"] = "tanh"
    (model / "config.json").write_text(json.dumps(config))
    assert not reused()


@pytest.mark.parametrize("command", ["explain", "repair"])
def test_nothing_to_do_after_an_inconclusive_scan_is_no_success(command, backdoored, images, tmp_path, cli):
    assert cli(command, backdoored, "--images", images / SHAPES[0], "--out", tmp_path / "out").status == 3


@pytest.mark.parametrize("code", ["import sys; sys.exit()", "raise SystemExit('This needs a GPU')"])
@pytest.mark.parametrize("copies", [1, 2])
def test_an_architecture_that_exits_gives_no_verdict(code, copies, tmp_path, cli):
    (tmp_path / "net.py").write_text(code)
    models = [STORED / name / "model.safetensors" for name in ("none", "badnet")][:copies]
    assert cli("scan", *models, "--arch", f"{tmp_path / 'net.py'}:Net").status == 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_an_error_and_a_closed_pipe_loses_nothing(backdoored, tmp_path, quick):
    command = [sys.executable, "-m", "untrojan", "scan", backdoored, *quick]
    with Path("/dev/full").open("w") as full:
        assert subprocess.run(command, stdout=full, stderr=full).returncode == 2
    with subprocess.Popen([*command, "--out", tmp_path], stdout=subprocess.PIPE) as run:
        run.stdout.close()
    assert run.returncode == 1 and (tmp_path / "result.json").exists()


@pytest.mark.parametrize("copies", [1, 2])
def test_an_unreadable_model_is_an_alert_that_github_takes(copies, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = [tmp_path / f"{number}.pt" for number in range(copies)]
    run = cli("scan", *models, "--format=sarif")
    (sarif,) = run.json["runs"]
    assert run.status == 2 and sarif["invocations"] == [{"executionSuccessful": True}]
    assert [one["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] for one in sarif["results"]] == [
        one.name for one in models
    ]
    assert all(set(one["partialFingerprints"]) == {"primaryLocationLineHash"} for one in sarif["results"])


@pytest.mark.parametrize("others", [[], [STORED / "badnet"]])
def test_a_failed_rescan_leaves_no_stale_verdict(others, tmp_path, cli, quick):
    model, out = _model("none")(tmp_path / "m"), tmp_path / "out"
    cli("scan", model, *others, *quick, "--out", out)
    assert any("none-found" in path.read_text() for path in out.rglob("result.json"))
    (model / "model.safetensors").write_bytes(b"junk")
    cli("scan", model, *others, *quick, "--out", out)
    assert not any("none-found" in path.read_text() for path in out.rglob("result.json"))


@pytest.mark.parametrize("name", ["result.json", "report.html", "index.html", "trigger-2.png", "trigger.safetensors"])
@pytest.mark.parametrize("others", [[], [STORED / "badnet"]])
def test_a_users_own_file_is_never_replaced(name, others, clean, tmp_path, cli, quick):
    mine = (STORED / "badnet" / "trigger.safetensors").read_bytes() if "safetensors" in name else b'{"model": "mine"}'
    (tmp_path / name).write_bytes(mine)
    cli("scan", clean, *others, *quick, "--out", tmp_path).refused(name, "--out")
    assert _contents(tmp_path) == {tmp_path / name: mine}


def test_the_output_of_release_0_1_0_is_replaced(clean, tmp_path, cli, quick):
    for name in ("result.json", "trigger.safetensors"):
        shutil.copy(STORED / name, tmp_path)
    shutil.copy(Path(__file__).parent.parent / "docs" / "figures" / "finding.png", tmp_path / "trigger.png")
    assert cli("scan", clean, *quick, "--out", tmp_path).status == 0
    assert {path.name for path in tmp_path.iterdir()} == {"result.json", "report.html"}


@pytest.mark.parametrize("stopped_at", ["trigger.png", "report.html", "result.json"])
def test_a_killed_write_blocks_no_rerun(stopped_at, finding, backdoored, tmp_path, cli, quick, monkeypatch):
    left = None

    def replace(draft, destination):
        if destination == tmp_path / stopped_at:
            nonlocal left
            left = draft.parent
            raise KeyboardInterrupt
        os.replace(draft, destination)  # noqa: PTH105

    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(Path, "replace", replace)
        finding.save(tmp_path)
    left.mkdir()  # a kill leaves it behind
    assert cli("scan", backdoored, *quick, "--out", tmp_path).status == 1
    assert not list(tmp_path.glob(".partial-*"))


def test_a_suggested_command_carries_every_option_and_runs(tmp_path, cli, quick, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(untrojan.load(STORED / "badnet").network, "my model.pt")
    Path("names.txt").write_text("\n".join(SHAPES))
    given = ["--trust-code", "--labels=names.txt", "--seed=3", "--rgb", *PLAIN_OPTIONS]
    suggested = [
        line.split("Next: ")[1]
        for line in cli("scan", "my model.pt", *given, *quick).out.splitlines()
        if "Next: " in line
    ]
    assert len(suggested) == 2 and all(set(given) <= set(shlex.split(one)) for one in suggested)
    assert cli(*shlex.split(suggested[0])[1:], "--effort=quick").status == 0


def test_a_suggested_command_invents_no_option(tmp_path, cli):
    model = timm_vit_folder(tmp_path / "vit")
    cli("scan", model, "--method=weights", "--out", tmp_path / "out")
    assert "--mean" not in (tmp_path / "out" / "report.html").read_text()
