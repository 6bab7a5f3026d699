"""What makes a scan fast must not change what it computes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision import models

import untrojan
from tests.helpers import PLAIN, TARGET, pixels
from untrojan.models import acceleration
from untrojan.models.hooks import hooked
from untrojan.models.precision import half_precision
from untrojan.models.winograd import WinogradConv2d


@given(st.integers(1, 9), st.integers(1, 30), st.integers(1, 30), st.booleans(), st.booleans())
def test_winograd_gives_the_convolutions_output_and_gradient(count, height, width, bias, channels_last):
    torch.manual_seed(0)
    layer = nn.Conv2d(64, 70, 3, padding=1, bias=bias).requires_grad_(False)
    images, weights = torch.randn(count, 64, height, width), torch.randn(count, 70, height, width)
    images = (images.to(memory_format=torch.channels_last) if channels_last else images).requires_grad_()
    outputs = [one(images).mul_(weights) for one in (layer, WinogradConv2d(layer))]
    slopes = [torch.autograd.grad(one.sum(), images)[0] for one in outputs]
    assert torch.allclose(*outputs, atol=2e-4) and torch.allclose(*slopes, atol=2e-4)


@pytest.mark.parametrize(
    ("build", "winograd"), [(models.resnet18, 13), (lambda: timm.create_model("mobilenetv3_small_050"), 0)]
)
def test_the_optimised_model_has_no_batch_norm_left_and_answers_alike(build, winograd, monkeypatch):
    monkeypatch.setattr(acceleration, "half_precision", lambda device: None)
    torch.manual_seed(0)
    classifier = untrojan.load(build(), device="cpu", **PLAIN)
    layers = list(classifier.optimised.modules())
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
    assert sum(isinstance(layer, WinogradConv2d) for layer in layers) == winograd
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
