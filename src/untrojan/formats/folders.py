"""Model folders: untrojan's own, timm's and transformers', on disk or on the Hugging Face Hub."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from untrojan.core import files, limits
from untrojan.core.errors import UntrojanError, explained, require
from untrojan.formats.architectures import code_file
from untrojan.formats.loaded import Loaded, Request, Stated
from untrojan.formats.manifest import MANIFEST, WEIGHTS, Manifest
from untrojan.formats.torch_files import load_torch_file, read_state, refuse_code, shards
from untrojan.formats.weights import load_weights, save_state
from untrojan.models.origin import Origin, Saver

_WEIGHT_FILES = (WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_PROCESSOR = "preprocessor_config.json"


def download(name: str, trust_code: bool) -> Path:
    from huggingface_hub import snapshot_download

    with explained(f"{name} is not a file or folder, and the Hugging Face Hub did not give it", "check the name"):
        wanted = ["*.json", "model*.safetensors", *(["*.py"] if trust_code else [])]
        folder = Path(snapshot_download(name, allow_patterns=wanted))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(name, revision=folder.name, allow_patterns=["pytorch_model*.bin"])
    return folder


def weights_file(folder: Path) -> Path | None:
    return next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)


def load_folder(folder: Path, request: Request) -> Loaded:
    weights = weights_file(folder)
    if weights is None:
        raise UntrojanError(f"{folder} holds no {WEIGHTS}; give a model's own folder, or the checkpoint file in it.")
    parts = shards(weights)
    limits.check(sum(part.stat().st_size for part in parts), limits.MODEL_BYTES, f"The size in bytes of {folder}")
    if (folder / MANIFEST).is_file():
        return _load_planted(folder, request)
    config = json.loads((folder / "config.json").read_bytes()) if (folder / "config.json").is_file() else {}
    if "architecture" in config:
        return _load_timm(folder, config, parts)
    if "model_type" in config:
        return _load_transformers(folder, config, parts, request)
    return load_torch_file(weights, request)


def _as_folder(source: Path, names: list[str], save_weights: Saver, network: nn.Module, path: Path) -> None:
    path.mkdir()
    save_weights(network, path / WEIGHTS)
    for name in names:
        if (source / name).is_file():
            shutil.copyfile(source / name, path / name)


def _load_planted(folder: Path, request: Request) -> Loaded:
    manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    arch = request.arch or manifest.arch
    if not request.arch and code_file(arch):
        if not request.trust_code:
            raise refuse_code(folder, "its architecture as a Python file")
        arch = f"{folder / 'arch.py'}:{arch.rpartition(':')[2]}"
    known = manifest.preprocessing
    stated = Stated(
        known.mean,
        known.std,
        known.geometry.shape[1:],
        known.geometry.channels,
        manifest.labels,
        upsample=known.upsample,
    )
    loaded = load_weights(
        {"": read_state([folder / WEIGHTS])}, arch, stated, files.sha256(folder / WEIGHTS), str(folder)
    )
    save = partial(_as_folder, folder, [MANIFEST, "arch.py"], loaded.origin.save)
    return replace(loaded, origin=replace(loaded.origin, format="untrojan folder", save=save, suffixes=()))


def stated_by_timm(settings: dict[str, Any]) -> Stated:
    channels, *size = settings.get("input_size") or (None,)
    return Stated(
        mean=tuple(settings["mean"]) if "mean" in settings else None,
        std=tuple(settings["std"]) if "std" in settings else None,
        size=(size[0], size[1]) if size else None,
        channels=channels,
        crop=None if settings.get("crop_mode") == "squash" else settings.get("crop_pct"),
        interpolation=settings.get("interpolation"),
    )


def _load_timm(folder: Path, config: dict[str, Any], parts: list[Path]) -> Loaded:
    """The config is read here, because timm itself fills its gaps with ImageNet's figures in silence."""
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset

    name, settings = config["architecture"], config.get("pretrained_cfg", config)
    if not timm.is_model(name):
        raise UntrojanError(f"timm has no model called {name}; update timm, or check {folder / 'config.json'}.")
    classes = config.get("num_classes", settings.get("num_classes"))
    limits.check(classes or 0, limits.CLASSES, "The number of classes")
    arguments = {"num_classes": classes} | config.get("model_args", {})
    if outside := arguments.keys() & {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path"}:
        raise UntrojanError(f"{folder / 'config.json'} asks for weights from elsewhere; remove {min(outside)} from it.")
    network = timm.create_model(name, **arguments)
    network.load_state_dict(read_state(parts))

    labels = config.get("label_names") or settings.get("label_names")
    if isinstance(labels, dict):
        labels = [labels.get(str(index), str(index)) for index in range(network.num_classes)]
    if not labels and "in1k" in settings.get("tag", "") and (subset := infer_imagenet_subset(network)):
        labels = ImageNetInfo(subset).label_descriptions()
    built = Stated(size=declared_size(network), channels=arguments.get("in_chans"), labels=labels)
    save = partial(_as_folder, folder, ["config.json"], save_state)
    return Loaded(
        network, Origin("timm", files.sha256(*parts), save, (), arch=name), built.over(stated_by_timm(settings))
    )


def declared_size(network: nn.Module) -> tuple[int, int] | None:
    """The one resolution that a transformer was built for."""
    side = getattr(getattr(network, "patch_embed", None), "img_size", None) or getattr(network, "image_size", None)
    return (side, side) if isinstance(side, int) else side


def _load_transformers(folder: Path, config: dict[str, Any], parts: list[Path], request: Request) -> Loaded:
    if "auto_map" in config and not request.trust_code:
        raise refuse_code(folder, "its own modelling code")
    transformers = require("transformers", "transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network, report = transformers.AutoModelForImageClassification.from_pretrained(
        folder,
        dtype=torch.float32,
        trust_remote_code=request.trust_code,
        attn_implementation=None,  # a config may name a kernel to download and run
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise UntrojanError(f"{folder} lacks the weight {min(report['missing_keys'])}; give a trained classifier.")
    labels = [network.config.id2label[index] for index in range(network.config.num_labels)]
    side = getattr(network.config, "image_size", None)
    stated = Stated(
        size=(side, side) if isinstance(side, int) else side and tuple(side),
        channels=getattr(network.config, "num_channels", None),
        labels=None if labels[0] == "LABEL_0" or len(labels) == 1 else labels,
    )
    if (folder / _PROCESSOR).is_file():
        stated = _stated_by_processor(json.loads((folder / _PROCESSOR).read_bytes())).over(stated)

    def save(changed: Any, path: Path) -> None:
        changed.save_pretrained(path)
        if (folder / _PROCESSOR).is_file():
            shutil.copyfile(folder / _PROCESSOR, path / _PROCESSOR)

    return Loaded(network, Origin("transformers", files.sha256(*parts), save, (), arch=config["model_type"]), stated)


def _stated_by_processor(settings: dict[str, Any]) -> Stated:
    def sides(value: Any) -> tuple[int, int] | None:
        if isinstance(value, dict):
            value = (value["height"], value["width"]) if "height" in value else value.get("shortest_edge")
        return (value, value) if isinstance(value, int) else value and tuple(value)

    def on_unit_scale(key: str, neutral: float) -> tuple[float, ...] | None:
        values = settings.get(key) if settings.get("do_normalize", True) else neutral
        scale = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
        return (
            None
            if values is None
            else tuple(round(value / scale, 9) for value in torch.tensor(values, dtype=torch.float64).view(-1).tolist())
        )

    size, crop = sides(settings.get("size")), settings.get("crop_pct")
    if size and settings.get("do_center_crop") and (cropped := sides(settings.get("crop_size"))):
        size, crop = cropped, cropped[0] / size[0]
    interpolation = "bicubic" if settings.get("resample") == 3 else "bilinear"
    return Stated(
        on_unit_scale("image_mean", 0.0), on_unit_scale("image_std", 1.0), size, crop=crop, interpolation=interpolation
    )
