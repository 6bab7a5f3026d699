"""A faster copy of a model, for searching. Every step is checked against the original and dropped if it differs."""

import copy
import logging
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from untrojan.models.depthwise import DepthwiseConv2d
from untrojan.models.hooks import hooked
from untrojan.models.outputs import Logits
from untrojan.models.precision import half_precision

_BATCH_NORMS = "torch.nn.modules.batchnorm.BatchNorm2d", "timm.layers.norm_act.BatchNormAct2d"
_EXACT, _ROUGH = 1e-3, 0.1  # errors allowed, over the spread of the logits
_log = logging.getLogger(__name__)


class FoldedNorm(nn.Module):
    """What is left of a BatchNorm that the convolution before it has taken in."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.act = getattr(norm, "act", nn.Identity())  # timm's norms hold their activation

    def forward(self, values: Tensor) -> Tensor:
        return self.act(values)


def _half_precision(model: Logits, pixels: Tensor) -> Logits:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.to(half_precision(pixels.device))
    model.autocast = half_precision(pixels.device)
    if pixels.device.type == "cpu":
        for convolution, name in _convolutions(model).items():
            if DepthwiseConv2d.suits(convolution):
                model.set_submodule(name, DepthwiseConv2d(convolution).eval())
        for layer in model.modules():  # the fused attention of a CPU is slower than its plain matrix products
            if getattr(layer, "fused_attn", False) is True:
                layer.fused_attn = False  # type: ignore[assignment]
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
    norms = _replaceable(model, *_BATCH_NORMS)
    if not norms:
        return model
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
            model.set_submodule(name, FoldedNorm(norm))  # type: ignore[arg-type]
    return model.requires_grad_(False)


def _copy(model: Logits) -> Logits:
    """With another library's modules rewritten in torch's, where they offer that."""
    rewritten: dict[int, Any] = {id(one): one.in_torch() for one in model.modules() if hasattr(one, "in_torch")}  # type: ignore[operator]
    return copy.deepcopy(model, rewritten).requires_grad_(False)


def optimise(model: Logits, pixels: Tensor, halved: bool = True) -> Logits:
    """`pixels` are two or more images that the copy must answer alike. Unless `halved`, only rounding differs."""
    with torch.no_grad():
        expected = model(pixels)
    spread = (expected - expected.mean(1, keepdim=True)).square().mean().sqrt()

    def attempt(start: Logits, tolerance: float, *steps: Callable[[Logits, Tensor], Logits]) -> Logits | None:
        try:
            trial = reduce(lambda done, step: step(done, pixels), steps, _copy(start))
            logits = trial(pixels.clone().requires_grad_())
            logits.sum().backward()
        except Exception as error:  # users' networks may use .view, or operations that half precision lacks
            _log.debug("Optimising: %s failed: %s", [step.__name__ for step in steps], error)
            return None
        return trial if (logits - expected).square().mean().sqrt() <= tolerance * spread else None

    exact = (
        attempt(model, _EXACT, _channels_last, _fold_batch_norm)
        or attempt(model, _EXACT, _fold_batch_norm)
        or attempt(model, _EXACT, _channels_last)
        or model
    )
    return (halved and half_precision(pixels.device) and attempt(exact, _ROUGH, _half_precision)) or exact
