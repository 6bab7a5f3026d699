"""The commands on the pretend accelerator. test_speed.py runs this file in a process of its own."""

import os
from pathlib import Path

import pytest
import torch

import untrojan
from tests.accelerator import DEVICE, WAITS, Accelerator
from tests.helpers import STORED, TARGET, corner_patch, pixels, timm_vit_folder
from untrojan.core.seeding import seeded
from untrojan.detection.unexplained import UnexplainedGain
from untrojan.inversion.spaces import SmoothSpace
from untrojan.lab.shapes import shape_images
from untrojan.triggers import Additive

MODEL = Path(os.environ["BACKDOORED"])
IMAGES = shape_images(200, 7).pixels
ON = {"device": str(DEVICE)}


@pytest.fixture(autouse=True)
def accelerator():
    WAITS.clear()
    with Accelerator(), torch.autograd.set_multithreading_enabled(False):
        yield


def test_it_refuses_what_cuda_refuses_and_counts_waits():
    with pytest.raises(RuntimeError, match="both"):
        torch.ones(2, device=DEVICE) + torch.ones(2)
    untrojan.load(MODEL, **ON).predict(IMAGES[:2])
    assert WAITS


def test_a_scan_waits_between_searches_and_never_for_a_step(tmp_path):
    model = untrojan.load(MODEL, **ON)
    WAITS.clear()
    result = untrojan.scan(model, IMAGES)
    assert result.findings[0].target == TARGET
    assert not [place for place in WAITS if place.startswith(("optimiser", "spaces"))]
    assert WAITS.total() < 300, WAITS  # it takes more steps than that
    result.save(tmp_path)


def test_a_repair_waits_between_rounds_and_never_for_a_step(tmp_path, brief_repair):
    result = untrojan.repair(MODEL, IMAGES, tmp_path / "out", effort="quick", **ON)
    assert result.after.attack_success < 0.5 < result.before.attack_success
    assert not [place for place in WAITS if place.startswith(("optimiser", "unlearn", "whitening"))]
    assert sum(count for place, count in WAITS.items() if place.startswith(("trigger_pool", "examples"))) < 20, WAITS


def test_a_self_test_runs():
    assert untrojan.scan(STORED / "none", IMAGES, effort="quick", self_test=True, **ON).self_test[0].took_hold


def test_a_trace_and_its_guard_run(tmp_path):
    suspects, trigger = shape_images(200, 3).pixels, corner_patch(TARGET, side=3)
    suspects[:12] = trigger.trigger(suspects[:12])
    for known in (None, trigger):
        result = untrojan.trace(MODEL, (suspects, torch.arange(200) % 10), IMAGES[:60], known, out=tmp_path, **ON)
        assert result.suspects.flags[:12].sum() >= 10
    assert untrojan.Guard(MODEL, result, **ON)(suspects[:12])[1].sum() >= 10


def test_explain_agrees_with_the_cpu_and_plant_and_evaluate_run(tmp_path, monkeypatch):
    monkeypatch.setattr("untrojan.models.precision.cpu_has_bfloat16", lambda: False)  # both sides at one precision
    vit = timm_vit_folder(tmp_path / "vit")
    here, there = (untrojan.explain(vit, pixels(24), corner_patch(), **on) for on in ({"device": "cpu"}, ON))
    assert here.best_layer == there.best_layer
    planted = untrojan.plant("cnn", shape_images(300, 0), "badnet", tmp_path / "cnn", samples=300, **ON)
    assert planted.targets == [0]
    assert untrojan.evaluate(MODEL, IMAGES, MODEL / "trigger.safetensors", **ON).attack_success > 0.9


@pytest.mark.parametrize("name", ["encoder", "label-off"])
def test_other_tasks_are_scanned(name):
    assert untrojan.scan(STORED / name, shape_images(400, 7), **ON).verdict == "backdoored"


def test_its_random_numbers_follow_the_seed_and_the_callers_are_kept():
    torch.manual_seed(11)
    model = untrojan.load(MODEL, **ON)
    with seeded(5, DEVICE):
        model.to(DEVICE)
        assert torch.pretend.seed == 5
    assert torch.pretend.seed == 11


def test_odd_sides_and_regressions_need_nothing_that_apple_lacks():
    classifier = untrojan.load(MODEL, size=36, **ON)
    with seeded(0, DEVICE):
        shown = torch.rand(40, 3, 36, 36)
        stepped = SmoothSpace().step(Additive(shown[:1] / 9), {"delta": shown[1:2]}, torch.tensor([0.1]), 1)
        assert 0 <= UnexplainedGain(classifier, shown)(stepped, 0) <= 2
