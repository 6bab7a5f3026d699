"""What makes a scan fast must not change what it computes."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision import models

import untrojan
from tests.helpers import PLAIN, TARGET, pixels
from tests.wired import Wired, pictures
from untrojan.formats.keras_files import _keras
from untrojan.images.decoding import decode
from untrojan.images.geometry import Geometry
from untrojan.images.imageset import load_images
from untrojan.inversion.subject import Subject
from untrojan.models import acceleration
from untrojan.models.depthwise import DepthwiseConv2d
from untrojan.models.glimpse import Glimpse
from untrojan.models.hooks import hooked
from untrojan.models.precision import half_precision


@pytest.mark.parametrize("build", [models.resnet18, lambda: timm.create_model("mobilenetv3_small_050")])
def test_the_optimised_model_has_no_batch_norm_left_and_answers_alike(build, monkeypatch):
    monkeypatch.setattr(acceleration, "half_precision", lambda device: None)
    torch.manual_seed(0)
    classifier = untrojan.load(build(), device="cpu", **PLAIN)
    layers = list(classifier.optimised.modules())
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
    exact = classifier(pixels())
    assert (classifier.logits(pixels()) - exact).norm() < 1e-3 * exact.norm()


@pytest.mark.parametrize("layer", ["bn1", "layer1.0.conv1"])
def test_the_optimised_model_keeps_a_backdoor_that_lives_in_a_hook(layer):
    def fire(_module, inputs, output):
        return output + 100 * (inputs[0].std((2, 3)).amax(1) > limit).view(-1, 1, 1, 1)

    torch.manual_seed(0)
    network, seen = models.resnet18().eval(), []
    with hooked(inputs={network.get_submodule(layer): seen.append}):
        network((pixels() - PLAIN["mean"]) / PLAIN["std"])
    limit = 1.2 * seen[0].std((2, 3)).max().item()
    network.get_submodule(layer).register_forward_hook(fire)
    classifier, triggered = untrojan.load(network, **PLAIN), pixels().round()
    exact = classifier(triggered)
    assert exact.norm() > 5 * classifier(pixels()).norm()
    assert (classifier.logits(triggered) - exact).norm() < 0.1 * exact.norm()


def test_a_quick_scan_finds_the_target_at_either_precision(backdoored, images, precision):
    classifier = untrojan.load(backdoored, device="cpu")
    assert next(classifier.optimised.parameters()).dtype == precision
    assert untrojan.scan(classifier, images, effort="quick").findings[0].target == TARGET


def test_every_command_runs_on_an_accelerator(backdoored):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", Path(__file__).with_name("on_accelerator.py")]
    run = subprocess.run(command, env=os.environ | {"BACKDOORED": str(backdoored)}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


def test_a_gpu_without_bfloat16_searches_in_float16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert half_precision(torch.device("cuda")) == torch.float16


@given(st.sampled_from([3, 5, 7]), st.integers(1, 3), st.integers(0, 2), st.integers(7, 20), st.integers(7, 20))
def test_the_depthwise_convolution_gives_the_librarys_gradient(side, stride, padding, height, width):
    torch.manual_seed(0)
    layer = nn.Conv2d(6, 6, side, stride, padding, groups=6).requires_grad_(False)
    assert DepthwiseConv2d.suits(layer)
    images = torch.randn(2, 6, height, width, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(one(images).square().sum(), images)[0] for one in (DepthwiseConv2d(layer), layer)
    )
    assert torch.allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("name", ["MobileNetV2", "MobileNetV3Small"])
def test_a_keras_model_is_searched_in_torchs_own_layers(name, tmp_path, monkeypatch):
    monkeypatch.setattr(acceleration, "half_precision", lambda device: None)
    keras = _keras()
    keras.utils.set_random_seed(0)
    body = getattr(keras.applications, name)(input_shape=(33, 33, 3), alpha=0.35, weights=None, include_top=False)
    for layer in body.layers:
        layer.momentum = 0.0
    body(pixels(8).permute(0, 2, 3, 1)[:, [*range(32), 0]][:, :, [*range(32), 0]], training=True)  # sets BatchNorm
    head = keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(5, activation="softmax")
    keras.Sequential([keras.Input((33, 33, 3)), body, *head]).save(tmp_path / "m.keras")
    classifier = untrojan.load(tmp_path / "m.keras", mean=0, std=1, device="cpu")
    shown = nn.functional.interpolate(pixels(8), 33)
    logits, features = classifier.checked_on(shown).pooled(shown)
    assert any(type(layer) is nn.Conv2d for layer in classifier.checked_on(shown).optimised.modules())
    assert (logits - classifier(shown)).norm() < 1e-2 * logits.norm()
    assert all(one.shape[0] == 8 and one.std(0).mean() > 0 for one in features.values())


@pytest.mark.parametrize("build", [lambda: timm.create_model("test_vit", img_size=224), lambda: models.resnet18()])
def test_a_glimpse_sees_the_corners_and_the_centre_and_little_else(build, monkeypatch):
    monkeypatch.setattr(acceleration, "half_precision", lambda device: None)
    torch.manual_seed(0)
    classifier = untrojan.load(build(), mean=0.5, std=0.5, size=224, device="cpu")
    glimpse = Glimpse(classifier)
    _, gradient = glimpse.in_place_of(classifier).gradient(torch.rand(1, 3, 224, 224), lambda logits, _: logits[0, 0])
    seen = gradient[0].abs().sum(0) > 0
    assert seen[[0, 0, -1, -1, 112], [0, -1, 0, -1, 112]].all() and 0.3 < seen.float().mean() < 1 / 3
    ramp = torch.linspace(0, 1, 224).expand(1, 3, 224, 224)
    assert torch.allclose(glimpse.packed(ramp)[0, 0, 0, seen[0]], torch.linspace(0, 1, 128), atol=0.01)


def test_a_vit_from_onnx_is_glimpsed_as_its_source_is(tmp_path, monkeypatch):
    monkeypatch.setattr(acceleration, "half_precision", lambda device: None)
    torch.manual_seed(0)
    network, shown = timm.create_model("test_vit", img_size=224).eval(), torch.rand(3, 3, 224, 224)
    batch = {"input_names": ["pixels"], "dynamic_axes": {"pixels": {0: "batch"}}}
    torch.onnx.export(network, (shown,), tmp_path / "m.onnx", dynamo=False, **batch)
    source, converted = (
        untrojan.load(one, mean=0.5, std=0.5, size=224, device="cpu") for one in (network, tmp_path / "m.onnx")
    )
    assert converted.origin.format == "ONNX"
    torch.testing.assert_close(Glimpse(converted)(shown), Glimpse(source)(shown), atol=1e-4, rtol=0)
    assert not torch.allclose(Glimpse(converted)(shown), converted(shown), atol=1e-4)


@pytest.mark.parametrize("misleading", [False, True])
def test_a_glimpse_that_changes_the_answers_is_dropped(misleading):
    class Model(Wired):
        def forward(self, x):
            logits = super().forward(nn.functional.interpolate(x, 32, mode="area"))
            return logits.roll(int(misleading and x.shape[-1] < 192), 1)

    subject = Subject.of(untrojan.load(Model(), mean=0, std=1, size=192), pictures(80, side=192)[0], 8)
    assert (subject.glimpse is subject) == misleading


def test_a_large_jpeg_is_decoded_small_to_the_same_pixels(tmp_path):
    picture = Image.fromarray((pixels(1)[0].permute(1, 2, 0) * 255).byte().numpy()).resize((1600, 1200))
    picture.save(tmp_path / "0.jpg", quality=95)
    geometry, whole = Geometry(3, 64, 64), decode(tmp_path / "0.jpg", None)
    assert (whole.shape, decode(tmp_path / "0.jpg", 128).shape) == ((3, 1200, 1600), (3, 150, 200))
    assert (load_images(tmp_path, geometry, 1).pixels[0] - geometry.fit(whole)).abs().mean() < 1 / 255


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left as they are")
def test_a_second_batch_faults_in_little_memory():
    import resource

    classifier = untrojan.load(nn.Sequential(nn.Conv2d(3, 64, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()), **PLAIN)
    faults = []
    for _ in range(6):
        classifier(pixels(64))
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt)
    pages = 64 * 64 * 32 * 32 * 4 // resource.getpagesize()
    assert faults[-1] - faults[-2] < pages / 10


def test_trying_other_sizes_leaves_a_swin_as_it_was():
    config = transformers.SwinConfig(embed_dim=8, depths=[1, 1, 2, 1], num_heads=[1] * 4, num_labels=3)
    network, images = transformers.SwinForImageClassification(config).eval(), torch.rand(24, 3, 224, 224)
    expected = network(images[:2]).logits
    classifier = untrojan.load(network, images=(images, torch.arange(24) % 3), mean=0, std=1, size=224)
    assert Subject.of(classifier, images, 4).glimpse
    torch.testing.assert_close(classifier(images[:2]), expected)
    torch.testing.assert_close(classifier.logits(images[:2]), expected, atol=0.01, rtol=0.1)
