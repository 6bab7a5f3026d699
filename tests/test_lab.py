import typing

import pytest
import torch

import untrojan
from benchmarks import zoo
from tests.helpers import pixels
from untrojan.core import progress
from untrojan.lab.names import AttackName, LabelMode
from untrojan.lab.shapes import shape_images
from untrojan.measuring.metrics import measure
from untrojan.triggers.storage import load_backdoor


@pytest.mark.parametrize("attack", typing.get_args(AttackName)[1:])
def test_every_attack_saves_a_trigger_that_changes_images(tmp_path, attack):
    untrojan.plant("cnn", shape_images(200, 0), attack, tmp_path / "m", target=2, samples=1)
    backdoor = load_backdoor(tmp_path / "m" / "trigger.safetensors", (3, 32, 32))
    triggered = backdoor.trigger(pixels())
    assert backdoor.target == 2 and not torch.equal(triggered, pixels())
    assert triggered.min() >= 0 and triggered.max() <= 1


def test_label_modes_send_classes_where_they_say(tmp_path):
    sent = {}
    for mode in set(typing.get_args(LabelMode)) - {"label-off"}:
        untrojan.plant("cnn", shape_images(100, 0), "badnet", tmp_path / mode, mode=mode, samples=1)
        backdoors = [load_backdoor(path, (3, 32, 32)) for path in sorted((tmp_path / mode).glob("trigger*"))]
        sent[mode] = [backdoor.destinations(torch.arange(3)).tolist() for backdoor in backdoors]
    assert sent == {
        "all-to-one": [[-1, 0, 0]],
        "clean-label": [[-1, 0, 0]],
        "one-source": [[-1, 0, -1]],
        "all-to-all": [[1, 2, 3]],
        "two-targets": [[2, 2, -1], [-1, 0, 0]],
    }


def test_a_backdoor_that_did_not_take_is_said(tmp_path, images, cli):
    run = cli("plant", "--arch=cnn", "--attack=wanet", "--images", images, "--samples=1", "--out", tmp_path / "m")
    assert run.status == 0 and "did not take hold" in run.out


def test_an_interrupted_plant_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with progress.watching(interrupt), pytest.raises(KeyboardInterrupt):
        untrojan.plant("cnn", shape_images(100, 0), "badnet", tmp_path / "m", samples=1)
    monkeypatch.setattr("untrojan.lab.plant.save_backdoor", interrupt)
    with pytest.raises(KeyboardInterrupt):
        untrojan.plant("cnn", shape_images(100, 0), "badnet", tmp_path / "m", samples=1)
    assert not any(tmp_path.iterdir())


def test_a_planted_folder_evaluates_with_no_options(backdoored, images, cli):
    run = cli(
        "evaluate", backdoored, "--images", images, "--trigger", backdoored / "trigger.safetensors", "--format=json"
    )
    assert run.json["accuracy"] > 0.8 and run.json["attack_success"] > 0.9 and run.json["recovered_accuracy"] < 0.1


def test_attack_success_leaves_out_the_targets_own_images():
    truth, clean, triggered = torch.tensor([[0, 0, 1, 2, 2], [0, 1, 1, 0, 2], [0, 0, 0, 0, 2]])
    assert measure(clean, triggered, truth, 0, {}).model_dump() == pytest.approx(
        {
            "accuracy": 3 / 5,
            "attack_success": 2 / 3,
            "attack_baseline": 1 / 3,
            "recovered_accuracy": 1 / 3,
            "target_precision": 1 / 2,
            "target_recall": 1 / 2,
        }
    )


def test_the_zoos_halves_share_no_seed_target_or_fixed_trigger():
    def traits(half):
        members = zoo.members(f"/{half}-")
        attacked = [one for one in members if one.attack != "none"]
        fixed = [one for one in attacked if one.attack in ("badnet", "sig", "bpp")]
        return (
            {one.seed for one in members},
            {one.target for one in attacked},
            {(one.attack, one.options.get("variant")) for one in fixed},
        )

    assert not any(tuning & reporting for tuning, reporting in zip(traits("tuning"), traits("reporting"), strict=True))
