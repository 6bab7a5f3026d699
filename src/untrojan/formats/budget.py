"""Refusing a config that asks for more than its weights hold, before anything is allocated."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from untrojan.core import limits
from untrojan.core.errors import UntrojanError

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.normal, torch.eye}
_SPARE_VALUES, _SPARE_TENSORS = 2**26, 4096  # for buffers and for a library's first, default head


class WithinBudget(TorchFunctionMode):
    """While a network is built, stops at the first tensor beyond a few times what is stored."""

    def __init__(self, name: object, values: int, tensors: int) -> None:
        super().__init__()
        self.name, self.values, self.tensors = name, 4 * values + _SPARE_VALUES, 8 * tensors + _SPARE_TENSORS

    @classmethod
    def of(cls, name: object, states: Mapping[str, Mapping[str, torch.Tensor]]) -> WithinBudget:
        tensors = [tensor for state in states.values() for tensor in state.values()]
        # A pickled view can claim any size, so it is the storage that counts.
        values = sum(min(one.numel(), one.untyped_storage().nbytes()) for one in tensors)
        return cls(name, values, len(tensors))

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and not any(isinstance(one, torch.Tensor) for one in (*args, *kwargs.values())):
            self.values -= func(*args, **kwargs | {"device": "meta"}).numel()
            self.tensors -= 1
            if min(self.values, self.tensors) < 0:
                raise UntrojanError(f"{self.name} describes a far larger network than its weights; check its config.")
        return func(*args, **kwargs)


def entries(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every plain value in a config, with the dotted keys that lead to it."""
    if isinstance(config, dict):
        for key, value in config.items():
            yield from entries(value, f"{path}.{key}".lstrip("."))
    elif isinstance(config, list):
        for value in config:
            yield from entries(value, path)
    else:
        yield path, config


def read_config(path: Path) -> dict[str, Any]:
    """A JSON file whose numbers are all small enough to hand to a library."""
    limits.check(path.stat().st_size, limits.TEXT_BYTES, f"The size in bytes of {path}")
    config = json.loads(path.read_bytes())
    for key, value in entries(config):
        if isinstance(value, int | float) and not re.search(r"seed|steps|samples|param|theta|max_pixels", key):
            limit = limits.CONFIG_NUMBER
            if re.search(r"num_(labels|classes)$", key):
                limit = limits.CLASSES
            elif re.search(r"(^|\.|img_|image_|input_|crop_|window_|pad_)size(\.(height|width|shortest_edge))?$", key):
                limit = 2 * limits.INPUT_SIDE
            elif key.endswith("crop_pct"):
                value, limit = 1 / max(value, 1e-9), 4
            limits.check(int(abs(value)), limit, f"{key} in {path}")
    return config
