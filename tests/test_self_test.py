import pytest
import torch

import untrojan
from tests.helpers import STORED, corner_patch
from untrojan.core import files
from untrojan.core.seeding import seeded
from untrojan.detection.self_test import _visible
from untrojan.lab.implant import Implanted, Implanter
from untrojan.lab.shapes import shape_images

SHAPES = shape_images(400, 7)


def test_test_backdoors_take_hold_and_are_found_and_nothing_is_written(clean, images, tmp_path, cli):
    before = files.sha256(*sorted(clean.iterdir()))
    run = cli("scan", clean, "--images", images, "--effort=quick", "--self-test", "--format=json", "--out", tmp_path)
    tests = run.json["self_test"]
    assert (run.status, len({one["attack"] for one in tests if one["took_hold"]})) == (0, 3)
    assert sum(one["found"] for one in tests) >= 2
    assert files.sha256(*sorted(clean.iterdir())) == before
    assert {path.name for path in tmp_path.iterdir()} == {"result.json", "report.html"}
    assert "found it" in (tmp_path / "report.html").read_text()


def test_it_notices_that_the_searches_are_switched_off(clean, monkeypatch):
    monkeypatch.setattr("untrojan.detection.loop.SEARCHES", [])
    assert untrojan.scan(clean, SHAPES, effort="quick").verdict == "none-found"
    result = untrojan.scan(clean, SHAPES, effort="quick", self_test=True)
    assert result.verdict == "inconclusive" and "missed a plain patch" in result.reason
    assert result.self_test[0].took_hold and not any(one.found for one in result.self_test)


def test_a_self_test_that_plants_nothing_is_no_pass(clean, monkeypatch):
    monkeypatch.setattr(Implanter, "implant", lambda self, *_: Implanted(self.original, 0, 1))
    result = untrojan.scan(clean, SHAPES, effort="quick", self_test=True)
    assert result.verdict == "inconclusive" and "could not plant" in result.reason


@pytest.mark.parametrize("name", ["encoder", "label-off"])
def test_a_backdoor_is_planted_for_any_task_and_the_original_stays(name):
    model, stripe = untrojan.load(STORED / name), corner_patch(side=6).trigger.map(lambda one: one.flip(2, 3))
    before = model(SHAPES.pixels[:8])
    with seeded(0):
        assert Implanter(model, SHAPES.pixels).implant(stripe, 0).took_hold
    assert torch.equal(model(SHAPES.pixels[:8]), before)


@pytest.mark.parametrize(("backgrounds", "colour"), [([0.5], [1, 1, 1]), ([1], [0, 0, 0]), ([0, 1], [1, 0, 0])])
def test_the_plain_patch_shows_on_the_images(backgrounds, colour):
    images = torch.tensor(backgrounds).float().view(-1, 1, 1, 1).expand(-1, 3, 32, 32)
    assert _visible(corner_patch().trigger, images).pattern[0, :, -1, -1].tolist() == colour


def test_it_says_what_it_needs(clean, images, cli):
    cli("scan", clean, "--self-test").refused("--images")
    cli("scan", clean, "--images", images, "--self-test", "--method=sts").refused("--method")
    result = untrojan.scan(clean, SHAPES.pixels[:8], self_test=True)
    assert (result.verdict, result.self_test) == ("inconclusive", []) and "was left out" in result.notes[-1]
