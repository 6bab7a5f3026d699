import onnxruntime
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file

import untrojan
from tests.helpers import PLAIN, PLAIN_OPTIONS, corner_patch, network_of, pixels, timm_vit_folder, tiny_transformer
from tests.test_formats import export, keras_model, prefixed, same_logits
from untrojan.core import files
from untrojan.explaining.explain import survey
from untrojan.lab.shapes import shape_images
from untrojan.repairing.checks import doubts
from untrojan.results.repair import Condition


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
    assert "verified" in (tmp_path / "repaired.report" / "report.html").read_text()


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


def test_the_original_never_passes_for_a_repair(backdoored, images, monkeypatch):
    monkeypatch.setattr("untrojan.repairing.loop._CHANCE", -10)  # no round is good enough
    result = untrojan.repair(backdoored, images, effort="quick")
    assert result.method == "unlearn" and result.after.attack_success < result.before.attack_success


def test_onnx_gives_onnx(backdoored, images, tmp_path):
    model = export(network_of(backdoored), tmp_path / "m.onnx")
    result = untrojan.repair(model, images, tmp_path / "out.onnx", effort="quick", **PLAIN)
    session = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: ((pixels(1) - 0.45) / 0.25).numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), result.repaired(pixels(1)), atol=1e-3, rtol=0)
    assert result.after.net_success < 0.2


def test_keras_gives_keras(tmp_path):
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


@pytest.mark.parametrize(
    "fault", [{"verdict": "inconclusive"}, {"agreement": 0.6}, {"target_share": 0.02}, {"attack_success": 0.4}]
)
def test_each_fault_denies_verification(fault):
    sound = Condition(verdict="none-found", score=0.1, target_share=0.1)
    assert not doubts(sound, sound, 200, 0.05) and len(doubts(sound, sound.model_copy(update=fault), 200, 0.05)) == 1


def test_orthogonalising_is_not_fitted_on_the_images_that_verify_it(monkeypatch):
    fitted = []
    monkeypatch.setattr("untrojan.repairing.repair.survey", lambda *given: fitted.append(given[1]) or survey(*given))
    untrojan.repair(
        tiny_transformer("timm vit"), pixels(32), None, corner_patch(), method="orthogonalize", effort="quick", **PLAIN
    )
    assert len(fitted[0].images) == 24
