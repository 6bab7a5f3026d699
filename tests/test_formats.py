import argparse
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import untrojan
from tests.helpers import PLAIN, PLAIN_OPTIONS, TARGET, network_of, pixels, timm_folder, tiny_transformer
from untrojan import UntrojanError
from untrojan.formats.checkpoints import read_checkpoint
from untrojan.formats.keras_files import _keras
from untrojan.formats.loaded import Request
from untrojan.lab.shapes import shape_images
from untrojan.models.small_nets import preact_resnet18


def same_logits(first, second, tolerance=1e-4):
    torch.testing.assert_close(first(pixels()), second(pixels()), atol=tolerance, rtol=0)


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def export(network, path, example=None):
    example = pixels(1) if example is None else example
    torch.onnx.export(network.eval(), (example,), path, verbose=False)
    return path


def test_four_forms_of_one_model_give_the_same_logits_and_verdict(tmp_path, images):
    (tmp_path / "net.py").write_text(
        "import timm\ndef net(): return timm.create_model('test_resnet', num_classes=10, output_stride=8)\n"
    )
    arch = f"{tmp_path / 'net.py'}:net"
    untrojan.plant(arch, shape_images(4000, 0), "badnet", tmp_path / "m", target=TARGET, patch_size=4, samples=8000)
    network = untrojan.load(tmp_path / "m", trust_code=True).network
    torch.save(network.state_dict(), tmp_path / "m.pt")
    forms = [
        untrojan.load(tmp_path / "m.pt", arch=arch, **PLAIN),
        untrojan.load(timm_folder(tmp_path / "timm", network, "test_resnet", 10, output_stride=8)),
        untrojan.load((tmp_path / "timm" / "model.safetensors").rename(tmp_path / "m.safetensors"), arch=arch, **PLAIN),
        untrojan.load(export(network, tmp_path / "m.onnx"), **PLAIN),
    ]
    for form in forms:
        same_logits(form, forms[0])
        assert untrojan.scan(form, images, effort="quick").findings[0].target == TARGET


@pytest.mark.parametrize(
    "packed",
    [
        lambda state: {"epoch": 3, "state_dict": prefixed(state, "module."), "best": np.float64(0.9)},
        lambda state: {"net": state, "args": argparse.Namespace(folder=Path("runs")), "losses": np.zeros(3)},
        lambda state: {"state_dict": prefixed(state, "model.") | {"loss.weight": torch.ones(2)}, "loops": {}},
        lambda state: prefixed(state, "_orig_mod."),
        lambda state: {key: value.half() if value.is_floating_point() else value for key, value in state.items()},
    ],
)
def test_state_dicts_load_as_people_save_them(tmp_path, clean, packed):
    torch.save(packed(network_of(clean).state_dict()), tmp_path / "saved.ckpt")
    same_logits(untrojan.load(tmp_path / "saved.ckpt", arch="resnet", **PLAIN), untrojan.load(clean), 0.05)


def test_sharded_safetensors_load(tmp_path, clean):
    state = load_file(clean / "model.safetensors")
    homes = {key: f"model-{at % 2}.safetensors" for at, key in enumerate(state)}
    for name in set(homes.values()):
        save_file({key: value for key, value in state.items() if homes[key] == name}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    same_logits(untrojan.load(tmp_path, arch="resnet", **PLAIN), untrojan.load(clean))


def test_the_class_count_comes_from_the_weights(tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=7).state_dict(), tmp_path / "m.pth")
    assert untrojan.load(tmp_path / "m.pth", arch="timm:test_resnet", **PLAIN).classes == 7


def test_a_backdoorbench_result_needs_no_options(tmp_path):
    network = preact_resnet18(3, 32, 32, 43).eval()
    saved = {"model_name": "preactresnet18", "num_classes": 43, "model": network.state_dict(), "img_size": (32, 32, 3)}
    torch.save(saved | {"bd_train": {"poison_indicator": np.zeros(5)}}, tmp_path / "attack_result.pt")
    same_logits(untrojan.load(tmp_path / "attack_result.pt"), network)


def test_a_transformers_folder_brings_its_preprocessing_and_labels(tmp_path):
    network = tiny_transformer("transformers vit")
    network.config.id2label = dict(enumerate("abcde"))
    network.save_pretrained(tmp_path)
    stated = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"height": 32, "width": 32}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stated))
    classifier = untrojan.load(tmp_path)
    same_logits(classifier, lambda x: network((x - 0.5) / 0.25).logits)
    assert list(classifier.labels) == list("abcde")


class ChannelsLast(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x.permute(0, 3, 1, 2)).softmax(1)


def test_channels_last_onnx_with_a_fixed_batch_gives_gradients(tmp_path, clean):
    path = export(ChannelsLast(network_of(clean)), tmp_path / "m.onnx", torch.rand(1, 32, 32, 3))
    classifier = untrojan.load(path, mean=0.45, std=0.25)
    assert classifier.differentiable
    same_logits(lambda x: classifier(x).softmax(1), lambda x: untrojan.load(clean)(x).softmax(1))


def test_a_vit_exported_to_onnx_gives_gradients(tmp_path):
    network = tiny_transformer("timm vit")
    classifier = untrojan.load(export(network, tmp_path / "m.onnx"), mean=0, std=1)
    assert classifier.differentiable
    same_logits(classifier, network)


def keras_model(*first):
    keras = _keras()
    keras.utils.set_random_seed(0)
    layers = keras.layers
    tail = [layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(5, activation="softmax")]
    return keras.Sequential([keras.Input((32, 32, 3)), *first, *tail])


@given(st.lists(st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool]), min_size=1))
def test_a_checkpoint_from_before_zip_files_is_read_whole_or_not_at_all(tmp_path, kinds):
    state = {f"layer{at}": (9 * pixels(at + 1, at)[:, 0]).to(kind) for at, kind in enumerate(kinds)}
    state |= {"view": state["layer0"][0, 3:].T, "storage": torch.empty(0), "last": torch.ones(3)}
    path = tmp_path / "m.pth"
    torch.save({"epoch": None, "state_dict": state}, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_checkpoint(path, Request())["state_dict"], state, rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UntrojanError, match="cannot be read"):
        read_checkpoint(path, Request())


@pytest.mark.parametrize("ending", [".keras", ".h5", ".hdf5"])
def test_keras_files_load(tmp_path, ending):
    model = keras_model()
    model.save(tmp_path / f"m{ending}")
    classifier = untrojan.load(tmp_path / f"m{ending}", mean=0, std=1)
    same_logits(lambda x: classifier(x).softmax(1), lambda x: model(x.permute(0, 2, 3, 1)).detach())


class MakesAFolder:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_run_code_is_refused_and_has_not_run(tmp_path, cli, zipped):
    marker = tmp_path / "marker"
    torch.save({"state_dict": MakesAFolder(marker)}, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    cli("scan", tmp_path / "m.pt", "--arch=resnet", *PLAIN_OPTIONS).refused("--trust-code")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("module.pt", torch.save),
        ("script.pt", lambda network, path: torch.jit._trace.trace(network, pixels(2)).save(path)),
        ("program.pt2", lambda network, path: torch.export.save(torch.export.export(network, (pixels(2),)), path)),
    ],
)
def test_files_that_hold_code_load_only_when_trusted(tmp_path, clean, name, save):
    save(network_of(clean), tmp_path / name)
    with pytest.raises(UntrojanError, match="trust_code=True"):
        untrojan.load(tmp_path / name, **PLAIN)
    same_logits(untrojan.load(tmp_path / name, trust_code=True, **PLAIN), untrojan.load(clean))


@pytest.mark.parametrize("ending", [".keras", ".h5"])
def test_a_lambda_layer_is_refused(tmp_path, ending):
    keras_model(_keras().layers.Lambda(lambda x: x * 2)).save(tmp_path / f"m{ending}")
    with pytest.raises(UntrojanError, match=r"Lambda.*trust_code=True"):
        untrojan.load(tmp_path / f"m{ending}", mean=0, std=1)


def test_unstated_preprocessing_is_chosen_by_accuracy_and_said_or_else_refused(clean, images, cli):
    network = network_of(clean)
    drawn = shape_images(200, 3)
    chosen = untrojan.load(network, images=(drawn.pixels, drawn.labels))
    assert chosen.preprocessing.std[0] < 0.6 and "preset" in chosen.notes[-1]
    with pytest.raises(UntrojanError, match="mean= and std="):
        untrojan.load(network, images=drawn.pixels)


def test_a_users_module_is_never_changed(clean, images):
    network = network_of(clean).train().requires_grad_()
    before = {key: value.clone() for key, value in network.state_dict().items()}
    untrojan.scan(network, images, effort="quick", **PLAIN)
    assert network.training and all(parameter.requires_grad for parameter in network.parameters())
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(("data", "channels", "mean"), [("mnist", 1, (0.5,)), ("celeba", 3, (0.0,))])
def test_backdoorbench_names_its_data_set(tmp_path, data, channels, mean):
    saved = {"model_name": "preactresnet18", "num_classes": 10, "img_size": (28, 28, channels), "clean_data": data}
    torch.save(saved | {"model": preact_resnet18(channels, 28, 28, 10).state_dict()}, tmp_path / "attack_result.pt")
    assert untrojan.load(tmp_path / "attack_result.pt").preprocessing.mean == mean


class Vendors(nn.Sequential):
    def __setstate__(self, state):
        raise AssertionError("the vendor's code ran")


def test_a_pickled_module_gives_up_its_weights_without_running(tmp_path, clean, cli):
    torch.save(Vendors(*network_of(clean)), tmp_path / "m.pt")
    cli("scan", tmp_path / "m.pt", *PLAIN_OPTIONS).refused("--arch", "--trust-code")
    classifier = untrojan.load(tmp_path / "m.pt", arch="resnet", **PLAIN)
    same_logits(classifier, untrojan.load(clean))
    assert "Only the weights" in classifier.notes[0]


class CopiesAFolder(MakesAFolder):
    def __reduce__(self):
        return shutil.copytree, (str(self.marker.parent), str(self.marker))


def test_a_call_beside_good_weights_is_refused(tmp_path, clean, cli):
    marker = tmp_path / "marker"
    torch.save({"state_dict": network_of(clean).state_dict(), "x": CopiesAFolder(marker)}, tmp_path / "m.pt")
    cli("scan", tmp_path / "m.pt", "--arch=resnet", *PLAIN_OPTIONS).refused("copytree", "--trust-code")
    assert not marker.exists()


def test_an_architectures_neighbours_are_its_own_and_are_hashed(tmp_path, clean):
    loaded = []
    for factor in (1, 20):
        (tmp_path / f"{factor}").mkdir()
        (tmp_path / f"{factor}" / "blocks.py").write_text(f"FACTOR = {factor}\n")
        (net := tmp_path / f"{factor}" / "net.py").write_text(
            "import blocks, torch\nfrom untrojan.models.small_nets import residual_net\n"
            "class Net(torch.nn.Sequential):\n"
            "    def __init__(self): super().__init__(*residual_net(3, 32, 32, 10))\n"
            "    def forward(self, x): return blocks.FACTOR * super().forward(x)\n"
        )
        loaded.append(untrojan.load(clean / "model.safetensors", arch=f"{net}:Net", **PLAIN))
    same_logits(lambda x: 20 * loaded[0](x), loaded[1])
    assert loaded[0].origin.files["blocks.py"] != loaded[1].origin.files["blocks.py"]
