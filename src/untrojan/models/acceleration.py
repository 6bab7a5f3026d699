"""A faster copy of a model, for searching. Every step is checked against the original and dropped if it differs."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from untrojan.models.hooks import hooked
from untrojan.models.outputs import Logits
from untrojan.models.precision import half_precision
from untrojan.models.winograd import WinogradConv2d

_log = logging.getLogger(__name__)


def _half_precision(model: Logits, pixels: Tensor) -> Logits:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.to(half_precision(pixels.device))
    model.autocast = half_precision(pixels.device)
    return model


def _channels_last(model: Logits, _pixels: Tensor) -> Logits:
    model.memory_format = torch.channels_last
    return model.to(memory_format=torch.channels_last)


def _replaceable(model: nn.Module, *kinds: str) -> dict[Any, str]:
    """Layers and their names. A subclass or a hook could hold a backdoor that the check's clean images never wake."""
    return {
        layer: name
        for name, layer in model.named_modules()
        if f"{type(layer).__module__}.{type(layer).__name__}" in kinds
        and not (layer._forward_hooks or layer._forward_pre_hooks)
    }


def _convolutions(model: nn.Module) -> dict[nn.Conv2d, str]:
    return _replaceable(model, "torch.nn.modules.conv.Conv2d")


def _fold_batch_norm(model: Logits, pixels: Tensor) -> Logits:
    """Merge each BatchNorm into the convolution whose output it takes."""
    outputs: list[tuple[nn.Conv2d, Tensor]] = []
    inputs: list[tuple[str, Tensor]] = []
    convolutions = _convolutions(model)
    norms = _replaceable(model, "torch.nn.modules.batchnorm.BatchNorm2d", "timm.layers.norm_act.BatchNormAct2d")
    with hooked(
        {layer: partial(lambda layer, x: outputs.append((layer, x)), layer) for layer in convolutions},
        {layer: partial(lambda name, x: inputs.append((name, x)), name) for layer, name in norms.items()},
    ):
        model(pixels[:1])
    producers = {id(x): layer for layer, x in outputs}
    for name, x in inputs:
        # A convolution in another block may also feed a shortcut, as the stem of a pre-activation net does.
        if (layer := producers.get(id(x))) and convolutions[layer].rpartition(".")[0] == name.rpartition(".")[0]:
            norm = model.get_submodule(name)
            model.set_submodule(convolutions[layer], fuse_conv_bn_eval(layer, norm))  # type: ignore[arg-type]
            model.set_submodule(name, getattr(norm, "act", nn.Identity()))  # timm's norms hold their activation
    return model.requires_grad_(False)


def _winograd(model: Logits, _pixels: Tensor) -> Logits:
    for layer, name in _convolutions(model).items():
        if WinogradConv2d.suits(layer):
            model.set_submodule(name, WinogradConv2d(layer).eval())
    return model


def optimise(model: Logits, pixels: Tensor) -> Logits:
    with torch.no_grad():
        expected = model(pixels)
    spread = (expected - expected.mean(1, keepdim=True)).square().mean().sqrt()
    steps: list[tuple[Callable, float]] = [(_channels_last, 1e-3), (_fold_batch_norm, 1e-3)]
    if half_precision(pixels.device):
        steps.append((_half_precision, 0.06))
    elif pixels.device.type == "cpu":
        steps.append((_winograd, 1e-3))
    optimised = model
    for step, tolerance in steps:
        try:
            trial = step(copy.deepcopy(optimised), pixels)
            logits = trial(pixels.clone().requires_grad_())
            logits.sum().backward()
        except Exception as error:  # users' networks may use .view, or operations that half precision lacks
            _log.debug("Optimising: %s failed: %s", step.__name__, error)
            continue
        if (logits - expected).square().mean().sqrt() <= tolerance * spread:
            optimised = trial
    return optimised
