"""BackdoorBench's attack_result.pt, which names its architecture and data set."""

from dataclasses import replace
from typing import Any

from untrojan.formats.loaded import Loaded, Request, Stated
from untrojan.formats.weights import load_weights
from untrojan.models.preprocessing import PRESETS

_PRESET_BY_CLASSES = {10: "CIFAR-10", 43: "0-1", 100: "CIFAR-100", 200: "Tiny-ImageNet"}


def is_result(saved: dict[str, Any]) -> bool:
    return {"model_name", "num_classes", "model", "img_size"} <= saved.keys()


def load_result(saved: dict[str, Any], request: Request, sha256: str, name: str) -> Loaded:
    height, width, channels = map(int, saved["img_size"])
    preset = "MNIST" if channels == 1 else _PRESET_BY_CLASSES.get(int(saved["num_classes"]))
    mean, std = PRESETS[preset] if preset else (None, None)
    model_name = str(saved["model_name"])
    if not model_name.isidentifier():
        raise ValueError(f"{model_name} is not the name of a model")
    stated = Stated(mean, std, (height, width), channels, upsample=224 if model_name.startswith("vit_") else None)
    arch = request.arch or (model_name if model_name == "preactresnet18" else f"torchvision:{model_name}")
    loaded = load_weights({"": saved["model"]}, arch, request.stated.over(stated), sha256, name)
    return replace(loaded, origin=replace(loaded.origin, format="BackdoorBench"))
