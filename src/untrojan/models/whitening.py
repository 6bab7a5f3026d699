"""Brief training of a few layers: their weights, each with the inverse covariance of its clean inputs.

A step that is whitened with it moves far along features that only triggers excite, and hardly along those that clean
images need.
"""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from untrojan.models.classifier import Classifier
from untrojan.models.features import Taps

type Whiteners = dict[str, tuple[int, Tensor] | None]  # by a weight's name: its axis of inputs, and the matrix
_WIDEST = 4096  # input channels; the inverse is cubic in them
_ROWS_AN_IMAGE = 16
_RIDGE, _FOR_FEW_ROWS = 0.04, 0.2
_MOMENTUM = 0.7


@torch.no_grad()
def whiteners(classifier: Classifier, layers: list[str], pixels: Tensor) -> tuple[Whiteners, Tensor]:
    """With the images' logits. Where no layer can be read, every weight is trained as it is."""
    network, faster = classifier.network, classifier.optimised.network
    names = {
        weight: name for name, weight in network.named_parameters() if weight.is_floating_point() and weight.ndim > 1
    }
    layers = [name for name in layers if not _is_depthwise(network.get_submodule(name))]
    grams: dict[str, Tensor] = {}
    counts = Counter[str]()

    def gather(name: str, inputs: Tensor) -> Tensor:
        rows = inputs.movedim(1, -1) if isinstance(faster.get_submodule(name), nn.Conv2d) else inputs
        if (rows := rows.reshape(-1, rows.shape[-1])).shape[1] <= _WIDEST:
            rows = rows[torch.randperm(len(rows))[: _ROWS_AN_IMAGE * len(inputs)]].float()
            with torch.autocast(rows.device.type, enabled=False):
                grams[name] = rows.T @ rows + grams.get(name, 0)
            counts[name] += len(rows)
        return inputs.new_empty(0)

    logits = classifier.features(pixels, Taps(layers, keep=gather)).logits
    found: Whiteners = {}
    for name in layers:
        layer, gram = network.get_submodule(name), grams.get(name)
        weight = next(one for one in layer.parameters() if one.ndim > 1)
        axis = 1 if isinstance(layer, nn.Linear | nn.Conv2d) else weight.ndim - 2  # Keras puts the outputs last
        fits = gram is not None and len(gram) == weight.shape[axis]
        found[names[weight]] = (axis, _inverse(gram, counts[name])) if fits and gram is not None else None
    return found or dict.fromkeys(names.values()), logits


def whitened_steps(network: nn.Module, white: Whiteners) -> Callable[[float], None]:
    """Makes those weights trainable. A step changes the network's clean outputs by about the share that it is given."""
    weights = {name: one.requires_grad_() for name, one in network.named_parameters() if name in white}

    def step(size: float) -> None:
        for name, weight in weights.items():  # the layers' moves are nearly independent, so their squares add up
            _step(weight, white[name], size / len(weights) ** 0.5)

    return step


@torch.no_grad()
def _step(weight: Tensor, whitener: tuple[int, Tensor] | None, size: float) -> None:
    if weight.grad is not None:
        move = gradient = weight.grad.nan_to_num_(0, 0, 0)
        if whitener:
            # Contiguous, or torch would multiply each output channel's few rows apart.
            move = (gradient.movedim(whitener[0], -1).contiguous() @ whitener[1]).movedim(-1, whitener[0])
        length = (move * gradient).sum().clamp_min(1e-30).sqrt()
        weight.sub_(move * (size * weight.norm() / length))
        gradient.mul_(_MOMENTUM)


def _is_depthwise(layer: nn.Module) -> bool:
    """Those have few weights, whose gradient is slow."""
    return "Depthwise" in type(layer).__name__ or 1 < getattr(layer, "groups", 1) == getattr(layer, "in_channels", 0)


def _inverse(gram: Tensor, rows: int) -> Tensor:
    """Few rows leave directions empty that other clean images use."""
    gram = gram / (gram.diagonal().mean() + 1e-20)
    gram.diagonal().add_(_RIDGE + _FOR_FEW_ROWS * len(gram) / rows)
    return torch.linalg.inv(gram)
