"""Watching and changing activations, for the length of a `with`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from untrojan.models.wrappers import FixedBatch

type Edit = Callable[[Tensor], Tensor | None]


def _edit_output(edit: Edit, _module: nn.Module, _inputs: Any, output: Any) -> Any:
    if not isinstance(output, tuple):
        return edit(output)
    edited = edit(output[0])
    return None if edited is None else (edited, *output[1:])


def _edit_input(edit: Edit, _module: nn.Module, inputs: Any) -> Any:
    return _edit_output(edit, _module, None, inputs) if inputs else None


@contextmanager
def hooked(
    outputs: Mapping[nn.Module, Edit] | None = None, inputs: Mapping[nn.Module, Edit] | None = None
) -> Iterator[None]:
    """Pass modules' first output or input through a function, which returns a replacement or None."""
    with ExitStack() as stack:
        for module, edit in (outputs or {}).items():
            stack.enter_context(module.register_forward_hook(partial(_edit_output, edit)))
        for module, edit in (inputs or {}).items():
            stack.enter_context(module.register_forward_pre_hook(partial(_edit_input, edit)))
        yield


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Put the modules' attributes back afterwards. A small image shrinks the windows of transformers' Swin for good."""
    before = [(vars(module), vars(module).copy()) for module in model.modules()]
    try:
        yield
    finally:
        for attributes, kept in before:
            attributes.update(kept)


def has_kernel(module: object) -> bool:
    return type(module).__module__.startswith("keras.") and hasattr(module, "kernel")


@torch.no_grad()
def layers_in_order(model: nn.Module, pixels: Tensor) -> list[nn.Module]:
    """The convolutions and dense layers that run exactly once, Keras's too, in the order they run."""
    if any(isinstance(module, FixedBatch) for module in model.modules()):
        return []  # its layers never see a whole batch
    order: list[nn.Module] = []
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d) or has_kernel(module)]
    with hooked({layer: partial(lambda layer, _: order.append(layer), layer) for layer in layers}):
        model(pixels)
    return [layer for layer in order if order.count(layer) == 1]


def last_linear(model: nn.Module, pixels: Tensor) -> nn.Linear | None:
    """The head."""
    return next((layer for layer in reversed(layers_in_order(model, pixels)) if isinstance(layer, nn.Linear)), None)
