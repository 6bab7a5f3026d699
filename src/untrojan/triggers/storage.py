"""Trigger files."""

from dataclasses import fields
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, NonNegativeInt
from safetensors import safe_open
from safetensors.torch import save

from untrojan.core import files, limits
from untrojan.core.errors import UntrojanError, explained
from untrojan.triggers import (
    Additive,
    Backdoor,
    Filter,
    InputAware,
    Patch,
    Quantise,
    RoamingPatch,
    Steganographic,
    Warp,
)

_FAMILIES = {
    kind.family: kind for kind in (Additive, Filter, InputAware, Patch, Quantise, RoamingPatch, Steganographic, Warp)
}


class _Header(BaseModel):
    format_version: Literal[1]
    family: str
    target: NonNegativeInt | None
    routes: dict[NonNegativeInt, NonNegativeInt]
    off: bool = False
    recovered: bool = False  # by a scan, as part of its result


def trigger_stem(rank: int) -> str:
    return "trigger" if rank == 0 else f"trigger-{rank + 1}"


def save_backdoor(backdoor: Backdoor, path: Path, recovered: bool = False) -> None:
    header = _Header(
        format_version=1,
        family=backdoor.trigger.family,
        target=backdoor.target,
        routes=backdoor.routes,
        off=backdoor.off,
        recovered=recovered,
    )
    tensors = {name: tensor.contiguous().clone() for name, tensor in backdoor.trigger.to("cpu").tensors().items()}
    files.write(path, save(tensors, {"untrojan": header.model_dump_json()}))


def is_trigger_file(path: Path, recovered: bool = False) -> bool:
    """Whether this file holds a trigger and nothing else; with `recovered`, one that a scan wrote."""
    if path.suffix != ".safetensors" or not path.is_file():
        return False
    try:
        with safe_open(path, "pt") as file:
            header = _Header.model_validate_json(file.metadata()["untrojan"])
            return (
                set(file.keys()) == {one.name for one in fields(_FAMILIES[header.family])}
                and header.recovered >= recovered
            )
    except Exception:  # then it is something else
        return False


def load_backdoor(path: Path, shape: tuple[int, int, int]) -> Backdoor:
    """A saved trigger or an RGBA PNG, checked to work on images of this (channels, height, width)."""
    with explained(f"{path} cannot be read as a trigger", "give a file saved by scan or plant, or an RGBA PNG"):
        limits.check(path.stat().st_size, limits.SAMPLE_VALUES * 4, f"The size in bytes of {path}")
        backdoor = _read_png(path, shape) if path.suffix.lower() == ".png" else _read_saved(path)
    with explained(f"The trigger in {path} does not fit {shape[2]}x{shape[1]} images", "give one made for this model"):
        sample = backdoor.trigger(torch.full((2, *shape), 0.5))
        if len(backdoor.trigger) != 1 or sample.shape[1:] != shape or not sample.isfinite().all():
            raise ValueError("it gives no valid image")
    return backdoor


def _read_saved(path: Path) -> Backdoor:
    with safe_open(path, "pt") as file:
        if "untrojan" not in (file.metadata() or {}):
            raise ValueError("it has no trigger header")
        header = _Header.model_validate_json(file.metadata()["untrojan"])
        tensors = {name: file.get_tensor(name).float() for name in file.keys()}  # noqa: SIM118 (not a dict)
    return Backdoor(_FAMILIES[header.family](**tensors), header.target, header.routes, header.off)


def _read_png(path: Path, shape: tuple[int, int, int]) -> Backdoor:
    channels, height, width = shape
    with Image.open(path) as picture:
        if not picture.has_transparency_data:
            raise UntrojanError(f"{path} has no transparency to say where the trigger is; save it as an RGBA PNG.")
        if picture.size != (width, height):
            raise UntrojanError(
                f"{path} is {picture.width}x{picture.height}, but the model takes {width}x{height}; "
                "draw the trigger on a transparent canvas of that size."
            )
        pixels = np.array(picture.convert("RGBA").convert("LA" if channels == 1 else "RGBA"))
    layers = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    return Backdoor(Patch(layers[:, :-1], layers[:, -1:]), None)
