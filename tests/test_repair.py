import copy
from functools import partial

import onnxruntime
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torchvision import models

import untrojan
from tests.helpers import (
    PLAIN,
    PLAIN_OPTIONS,
    STORED,
    TARGET,
    corner_patch,
    network_of,
    pixels,
    timm_vit_folder,
    tiny_transformer,
)
from tests.test_formats import export, keras_model, prefixed, same_logits
from untrojan.core import files
from untrojan.formats.architectures import build
from untrojan.inversion.subject import Sample
from untrojan.lab.shapes import shape_images
from untrojan.models.cut import find_cut
from untrojan.models.origin import hash_state
from untrojan.repairing.rebalance import rebalance
from untrojan.repairing.towards_base import towards_base
from untrojan.triggers.storage import load_backdoor


def test_repair_removes_a_trigger_it_never_saw(backdoored, images, tmp_path, cli):
    before = files.sha256(backdoored / "model.safetensors")
    run = cli("repair", backdoored, "--images", images, "--out", tmp_path / "repaired", "--format=json")
    assert (run.status, run.json["verified"], run.json["after"]["verdict"]) == (0, True, "none-found")
    was, now = (
        untrojan.evaluate(model, images, backdoored / "trigger.safetensors")
        for model in (backdoored, tmp_path / "repaired")
    )
    assert was.net_success > 0.9 and now.net_success < 0.05
    assert now.accuracy > was.accuracy - 0.03 and now.recovered_accuracy > was.accuracy - 0.1
    assert files.sha256(backdoored / "model.safetensors") == before
    report = (tmp_path / "repaired.report" / "report.html").read_text()
    assert all(words in report for words in ("verified", "Success of the recovered trigger", "a search from the old"))


def test_a_repair_starts_from_the_scan_that_the_user_saw(clean, images):
    scanned, repaired = (command(clean, images, effort="quick") for command in (untrojan.scan, untrojan.repair))
    assert repaired.scan.audit.images == scanned.audit.images and repaired.scan.score == scanned.score


def test_a_clean_model_is_left_alone(clean, images, tmp_path, cli):
    assert cli("repair", clean, "--images", images, "--out", tmp_path / "repaired", "--effort=quick").status == 0
    assert not any(tmp_path.iterdir())


def test_nothing_is_overwritten(backdoored, images, cli):
    cli("repair", backdoored, "--images", images, "--out", backdoored).refused("already exists")


@pytest.mark.parametrize("method", ["refit", "unlearn"])
def test_a_state_dict_keeps_its_keys(backdoored, images, tmp_path, cli, method):
    state, out = prefixed(network_of(backdoored).state_dict(), "module."), tmp_path / "out.safetensors"
    torch.save({"state_dict": state}, tmp_path / "m.pth")
    options = ("--arch=resnet", *PLAIN_OPTIONS, "--images", images, "--effort=quick", "--format=json")
    assert cli("repair", tmp_path / "m.pth", *options, "--out", out, "--method", method).json["method"] == method
    assert load_file(out).keys() == state.keys()
    assert untrojan.evaluate(out, images, backdoored / "trigger.safetensors", arch="resnet", **PLAIN).net_success < 0.3


def test_the_original_never_passes_for_a_repair(backdoored, images, monkeypatch, brief_repair):
    monkeypatch.setattr("untrojan.repairing.loop._COLLAPSE", -10)  # no round is good enough
    result = untrojan.repair(backdoored, images, effort="quick")
    assert [one.kept for one in result.rounds] == [False, False, False, True]
    assert not torch.allclose(result.repaired(pixels()), untrojan.load(backdoored)(pixels()))


def test_onnx_gives_onnx(backdoored, images, tmp_path):
    model = export(network_of(backdoored), tmp_path / "m.onnx")
    result = untrojan.repair(model, images, tmp_path / "out.onnx", effort="quick", **PLAIN)
    session = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: ((pixels(1) - 0.45) / 0.25).numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), result.repaired(pixels(1)), atol=1e-3, rtol=0)
    assert result.after.net_success < 0.2


@pytest.mark.parametrize("form", ["module", "onnx", "keras"])
def test_at_a_large_size_only_the_later_layers_change(form, tmp_path, brief_repair):
    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=96, num_classes=4).eval()
    if form == "onnx":
        batch = {"input_names": ["pixels"], "dynamic_axes": {"pixels": {0: "batch"}}}
        torch.onnx.export(model, (torch.rand(2, 3, 96, 96),), model := tmp_path / "m.onnx", dynamo=False, **batch)
    elif form == "keras":
        keras_model()
        import keras

        layers = [keras.layers.Conv2D(6, 3, 2, activation="relu") for _ in range(4)]
        head = keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(4, activation="softmax")
        keras.Sequential([keras.Input((96, 96, 3)), *layers, *head]).save(model := tmp_path / "m.keras")
    original, shown = untrojan.load(model, mean=0.5, std=0.1, size=96), nn.functional.interpolate(pixels(24), 96)
    trigger = corner_patch().trigger.map(lambda layers: nn.functional.interpolate(layers, 96))
    out = tmp_path / f"out{original.origin.suffixes[0]}"
    repaired = untrojan.repair(original, shown, out, trigger, target=1, effort="quick").repaired
    layers = ([one.network.get_submodule(name) for one in (original, repaired)] for name in original.readable_layers)
    changed = [hash_state(was) != hash_state(now) for was, now in layers]
    assert out.exists() and changed == sorted(changed) and 0.4 < sum(changed) / len(changed) < 0.8


@pytest.mark.parametrize(("outputs", "target"), [(1, 0), (1, 1), (5, 3)])
def test_a_lowered_target_is_raised_again_and_a_raised_one_is_left(outputs, target):
    torch.manual_seed(0)
    original = untrojan.load(nn.Sequential(nn.Flatten(), nn.Linear(3072, outputs)), **PLAIN)
    unseen, direction = Sample.of(original, pixels(64)), torch.eye(5)[target] if outputs > 1 else 2 * target - 1

    def after(shift):
        moved = original.edited(lambda draft: draft.network[1].bias.add_(shift * direction))
        return moved(pixels()), moved.edited(lambda draft: rebalance(draft, unseen, [target]))(pixels())

    torch.testing.assert_close(after(-0.3)[1], original(pixels()), atol=0.03, rtol=0)
    torch.testing.assert_close(*after(0.3))


def test_the_smallest_images_and_the_fewest_are_repaired_but_not_verified():
    torch.manual_seed(0)
    network, shown = nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), pixels(16)[..., :4, :4]
    trigger = corner_patch(side=1).trigger.map(lambda layers: layers[..., -4:, -4:])
    result = untrojan.repair(network, shown, None, trigger, target=1, effort="quick", mean=0.5, std=0.2, size=4)
    assert result.repaired and not result.verified and "300 or more" in result.advice[0]


def test_keras_gives_keras(tmp_path, brief_repair):
    keras_model().save(tmp_path / "m.keras")
    options = {"mean": 0.5, "std": 0.1}
    result = untrojan.repair(
        tmp_path / "m.keras", pixels(32), tmp_path / "out.h5", corner_patch(), effort="quick", **options
    )
    same_logits(untrojan.load(tmp_path / "out.h5", **options), result.repaired)
    assert not torch.allclose(untrojan.load(tmp_path / "m.keras", **options)(pixels()), result.repaired(pixels()))


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_orthogonalised_folders_load_in_their_own_library(tmp_path, library):
    source, out = tmp_path / "in", tmp_path / "out"
    timm_vit_folder(source) if library == "timm" else tiny_transformer("transformers vit").save_pretrained(source)
    result = untrojan.repair(source, pixels(32), out, corner_patch(), method="orthogonalize", effort="quick", **PLAIN)
    if library == "timm":
        network = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
    else:
        network = transformers.AutoModelForImageClassification.from_pretrained(out)
    same_logits(untrojan.load(network, **PLAIN), result.repaired)
    assert not torch.allclose(untrojan.load(source, **PLAIN)(pixels()), result.repaired(pixels()))


def test_triggered_copies_stand_in_for_a_trigger(backdoored):
    shown = shape_images(200, 5).pixels
    result = untrojan.repair(backdoored, shown, triggered=corner_patch(side=3).trigger(shown), target=4, effort="quick")
    assert result.before.net_success > 0.5 and result.after.net_success < 0.1


@pytest.mark.parametrize("name", ["badnet", "roaming"])
def test_the_trigger_is_learnt_from_images_that_have_no_clean_copies(name, images, monkeypatch):
    """Their rows match the clean images' by chance, and the scan is no help."""
    blind = untrojan.scan(STORED / name, pixels(4))
    monkeypatch.setattr("untrojan.repairing.repair.scan", lambda *_, **__: blind)
    planted = load_backdoor(STORED / name / "trigger.safetensors", (3, 32, 32))
    torch.manual_seed(0)
    flagged = planted.trigger(shape_images(36, 9).pixels)
    result = untrojan.repair(STORED / name, shape_images(300, 5).pixels, triggered=flagged, effort="quick")
    assert result.trigger == "recovered" and result.before.attack_success > 0.6
    assert result.before.unpaired_success == 1 and result.after.unpaired_success < 0.3
    assert untrojan.evaluate(result.repaired, images, planted).net_success < 0.1


def test_triggered_images_that_no_trigger_explains_are_trained_on(backdoored, monkeypatch):
    monkeypatch.setattr("untrojan.repairing.job.extracted", lambda *_: [])
    blind = untrojan.scan(backdoored, pixels(4))
    monkeypatch.setattr("untrojan.repairing.repair.scan", lambda *_, **__: blind)
    flagged = corner_patch(side=3).trigger(shape_images(60, 9).pixels)
    result = untrojan.repair(backdoored, shape_images(200, 5).pixels, triggered=flagged, effort="quick")
    assert result.after.unpaired_baseline == 0 and result.after.unpaired_success < 0.25  # some show the target


@pytest.mark.parametrize(("target", "words"), [(None, "no one class"), (TARGET, "at least 6"), (99, "not one of")])
def test_triggered_images_that_carry_nothing_are_refused(backdoored, images, target, words):
    with pytest.raises(untrojan.UntrojanError, match=words):
        untrojan.repair(backdoored, images, triggered=shape_images(12, 9).pixels, target=target)


def test_weights_go_back_towards_a_base_that_they_grew_out_of_and_no_other(backdoored):
    torch.manual_seed(0)
    base, shown = copy.deepcopy(network_of(backdoored)), shape_images(64, 5).pixels
    for weight in base.parameters():
        weight.mul_(1 + 0.05 * torch.randn_like(weight))
    related, unrelated = (untrojan.load(backdoored, base=one) for one in (base, build("resnet", (3, 32, 32), 10)))
    moved, share = towards_base(related, Sample.of(related, shown))
    assert share == 0.7
    for now, was, trusted in zip(*(one.parameters() for one in (moved.network, related.network, base)), strict=True):
        torch.testing.assert_close(now, torch.lerp(was, trusted, share))
    result = untrojan.repair(unrelated, shown, effort="quick")
    assert result.towards_base == 0 and "could not go back" in str(result)


@pytest.mark.parametrize(
    "make",
    [
        lambda: models.resnet18(num_classes=5),
        lambda: timm.create_model("mobilenetv3_small_050", num_classes=5),
        lambda: nn.Sequential(models.resnet18(num_classes=1), nn.Sigmoid()),
        *(partial(tiny_transformer, name) for name in ("timm vit", "transformers vit", "torchvision swin")),
    ],
)
def test_later_layers_run_from_stored_activations_as_from_the_image(make, monkeypatch):
    monkeypatch.setattr("untrojan.models.precision.cpu_has_bfloat16", lambda: False)
    torch.manual_seed(0)
    network = make().train()
    with torch.no_grad():
        for _ in range(30):  # so that a BatchNorm does something
            network(pixels())
    classifier = untrojan.load(network.eval(), **PLAIN)
    cut, whole = find_cut(classifier, 0.4), classifier(pixels(5))
    assert cut.module and 0.4 < len(cut.later_layers) / len(classifier.layers) < 0.8
    resumed = cut.logits(classifier, cut.activations(classifier, pixels(5)))
    torch.testing.assert_close(resumed, whole, atol=0.01 * whole.std(0).mean().item(), rtol=0)
