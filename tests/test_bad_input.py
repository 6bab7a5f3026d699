import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import PLAIN_OPTIONS, network_of, pixels
from tests.test_formats import export, keras_model


@pytest.fixture(scope="module")
def whole(tmp_path_factory, backdoored):
    folder = tmp_path_factory.mktemp("whole")
    network = network_of(backdoored)
    torch.save(network.state_dict(), folder / "m.pt")
    shutil.copy(backdoored / "model.safetensors", folder / "m.safetensors")
    shutil.copy(backdoored / "trigger.safetensors", folder)
    torch.onnx.export(network, (pixels(1),), folder / "m.onnx", external_data=False, verbose=False)
    keras_model().save(folder / "m.keras")
    keras_model().save(folder / "m.h5")
    np.savez(folder / "images.npz", images=pixels(20).numpy())
    return folder


def truncated(content, data):
    return content[: data.draw(st.integers(0, len(content) - 30))]


def scrambled(content, data):
    """Both ends, where formats keep their structure. A changed weight is just another model."""
    noise = np.random.default_rng(data.draw(st.integers(0, 999))).bytes
    return noise(64) + content[64:-200] + noise(200)


NAMES = ["m.pt", "m.safetensors", "m.onnx", "m.keras", "m.h5", "trigger.safetensors", "images.npz"]


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=12)
@given(damage=st.sampled_from([truncated, scrambled]), data=st.data())
def test_a_damaged_file_gets_one_sentence(whole, tmp_path, backdoored, cli, name, damage, data):
    broken = tmp_path / name
    broken.write_bytes(damage((whole / name).read_bytes(), data))
    commands = {
        "trigger.safetensors": ["evaluate", backdoored, "--images", whole / "images.npz", "--trigger", broken],
        "images.npz": ["scan", backdoored, "--images", broken],
    }
    cli(*commands.get(name, ["scan", broken, "--arch=resnet", *PLAIN_OPTIONS])).refused(name)


@given(position=st.floats(0, 1, exclude_max=True))
def test_a_flipped_byte_in_a_checkpoints_weights_is_caught_by_its_checksum(whole, tmp_path, cli, position):
    content = bytearray((whole / "m.pt").read_bytes())
    weight = torch.load(whole / "m.pt")["4.weight"].contiguous().numpy().tobytes()
    content[content.index(weight[:16]) + int(position * len(weight))] ^= 0x10
    (tmp_path / "m.pt").write_bytes(content)
    cli("scan", tmp_path / "m.pt", "--arch=resnet", *PLAIN_OPTIONS).refused("m.pt")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.pt"], ["missing.pt", "does not exist"]),
        (["m.pt"], ["--arch"]),
        (["m.pt", "--arch=cnn", *PLAIN_OPTIONS], ["do not fit"]),
        (["m.pt", "--arch=timm:nothing", *PLAIN_OPTIONS], ["nothing"]),
        (["m.pt", "--arch=resnet", "--size=32"], ["--mean"]),
        (["m.pt", "--arch=resnet", "--size=32", "--mean=0,1", "--std=1"], ["--mean"]),
        (["m.pt", "--arch=resnet", "--size=32", "--mean=0", "--std=0"], ["--std"]),
        (["m.pt", "--arch=resnet", "--size=99999"], ["limit"]),
        (["m.pt", "--arch=resnet", *PLAIN_OPTIONS, "--images=nowhere"], ["nowhere"]),
        (["m.pt", "--arch=resnet", *PLAIN_OPTIONS, "--device=abacus"], ["--device"]),
        (["m.pt", "--arch=resnet", *PLAIN_OPTIONS, "--out=m.pt"], ["--out"]),
        (["m.pt", "--arch=resnet", *PLAIN_OPTIONS, "--method=weights"], ["ViT"]),
    ],
)
def test_a_mistake_names_its_cause(whole, cli, monkeypatch, arguments, words):
    monkeypatch.chdir(whole)
    cli("scan", *arguments).refused(*words)


def test_missing_onnx_weights_are_refused(tmp_path, clean, cli):
    export(network_of(clean), tmp_path / "m.onnx")
    (tmp_path / "m.onnx.data").unlink()
    cli("scan", tmp_path / "m.onnx", *PLAIN_OPTIONS).refused("m.onnx")
