"""BackdoorBench's attack_result.pt, which names its architecture and data set."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from untrojan.core import limits
from untrojan.formats.loaded import Loaded, Request, Stated
from untrojan.formats.states import find_states
from untrojan.formats.weights import load_weights
from untrojan.models.preprocessing import PRESETS

_PRESETS = {
    "cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "tiny": "Tiny-ImageNet", "imagenet": "ImageNet",
    "mnist": "-1 to 1", "gtsrb": "0-1", "celeba": "0-1",
}  # fmt: skip
_DATA_BY_CLASSES = {10: "cifar10", 43: "gtsrb", 100: "cifar100", 200: "tiny"}


def is_result(saved: dict[str, Any]) -> bool:
    return {"model_name", "num_classes", "model", "img_size"} <= saved.keys()


def load_result(saved: dict[str, Any], request: Request, path: Path) -> list[Loaded]:
    height, width, channels = map(int, saved["img_size"])
    data = saved.get("clean_data") or ("mnist" if channels == 1 else _DATA_BY_CLASSES.get(int(saved["num_classes"])))
    preset = _PRESETS.get(str(data))
    mean, std = PRESETS[preset] if preset else (None, None)
    model_name = str(saved["model_name"])
    if not model_name.isidentifier():
        raise ValueError(f"{model_name} is not the name of a model")
    stated = Stated(mean, std, (height, width), channels, upsample=224 if model_name.startswith("vit_") else None)
    arch = request.arch or (model_name if model_name == "preactresnet18" else f"torchvision:{model_name}")
    limits.check(max(height, width), limits.INPUT_SIDE, "The side of the model's input")
    sets = load_weights(find_states(saved), arch, request.stated.over(stated), path)
    notes = (
        (f"The input is normalised as BackdoorBench does for {data}.",) if preset and not request.stated.mean else ()
    )
    return [replace(one, origin=replace(one.origin, format="BackdoorBench"), notes=notes) for one in sets]
