"""One loader for every kind of model."""

import copy
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import nn

from untrojan.core import limits
from untrojan.core.errors import UntrojanError, explained
from untrojan.core.files import PathLike
from untrojan.core.options import option
from untrojan.core.seeding import seeded
from untrojan.formats import folders
from untrojan.formats.keras_files import load_keras
from untrojan.formats.loaded import Loaded, Request, Stated
from untrojan.formats.names import is_hub_name
from untrojan.formats.onnx_files import load_onnx
from untrojan.formats.settle import choose_preset, settle_geometry
from untrojan.formats.torch_files import load_torch_file
from untrojan.formats.weights import save_state
from untrojan.images.imageset import Images
from untrojan.images.label_files import read_labels
from untrojan.models.classifier import Classifier
from untrojan.models.origin import Origin, hash_state
from untrojan.models.precision import choose_device
from untrojan.models.preprocessing import Numbers, Preprocessing

Model = Classifier | nn.Module | PathLike
_log = logging.getLogger(__name__)
_LOADERS = {".onnx": load_onnx, ".h5": load_keras, ".hdf5": load_keras, ".keras": load_keras}


class LoadOptions(TypedDict, total=False):
    """The keywords of `load` that every command takes too."""

    arch: str | None
    mean: float | Sequence[float] | str | None
    std: float | Sequence[float] | str | None
    size: int | Sequence[int] | str | None
    channels: int | None
    labels: Sequence[str] | PathLike | None
    trust_code: bool
    device: str | torch.device | None


def load(
    model: Model,
    *,
    arch: str | None = None,
    mean: float | Sequence[float] | str | None = None,
    std: float | Sequence[float] | str | None = None,
    size: int | Sequence[int] | str | None = None,
    channels: int | None = None,
    labels: Sequence[str] | PathLike | None = None,
    trust_code: bool = False,
    device: str | torch.device | None = None,
    images: Images = None,
    needs_input: bool = True,
) -> Classifier:
    """Read a model, so that it can be given to several commands. A module is copied, never changed.

    Args:
        model: A module, a model file or folder, a Hugging Face name, or a loaded `Classifier`.
        arch: For a file of weights alone: "timm:NAME", "torchvision:NAME", or "FILE.py:FACTORY", which runs that file.
        mean: Subtracted from pixels on the 0-1 scale: one number, or one for each of red, green and blue.
        std: The pixels are then divided by this.
        size: The side of the model's input, or its height and width.
        channels: 1 for grey input, 3 for colour.
        labels: The class names, or a file that holds them.
        trust_code: Load files that can run code, such as pickled modules.
        device: Such as "cpu" or "cuda". The default is a GPU if there is one.
        images: Images from which to settle a size or normalisation that nothing states.
        needs_input: False leaves an unstated normalisation unsettled, for work on the weights alone.

    Example:
        >>> classifier = untrojan.load("model.pth", arch="timm:resnet18", size=224, mean=0.5, std=0.5)
        >>> classifier(torch.rand(2, 3, 224, 224))
    """
    if isinstance(model, Classifier):
        if any(option is not None for option in (arch, mean, std, size, channels, labels, device)):
            raise UntrojanError("The model is already loaded; give its options to untrojan.load.")
        return model
    if (mean is None) != (std is None):
        raise UntrojanError(f"{option('mean')} and {option('std')} go together; give both.")
    given = Stated(_numbers(mean, "mean"), _numbers(std, "std"), _size(size), channels)
    chosen_device = choose_device(device)
    name = type(model).__name__ if isinstance(model, nn.Module) else os.fspath(model)
    with seeded(0), explained(f"{name} cannot be loaded", "check that it is a complete image classifier"):
        loaded = (
            _from_module(model) if isinstance(model, nn.Module) else _from_name(name, Request(arch, given, trust_code))
        )
        _log.info("Read %s as %s, which states %s", name, loaded.origin.format, replace(loaded.stated, labels=None))
        stated = given.over(loaded.stated)
        geometry, notes = settle_geometry(loaded.network.eval(), stated, images)
        notes = [*loaded.notes, *notes]
        origin = "stated by the user" if given.mean else "stated by the model" if stated.mean else "not stated"
        preprocessing = Preprocessing(geometry, stated.mean or (0.0,), stated.std or (1.0,), origin, stated.upsample)
        classifier = Classifier(name, loaded.network, preprocessing, loaded.origin, chosen_device, notes=notes)
        classifier.labels = _labels(labels, stated, classifier.classes)
        if (stated.mean and stated.std) or not needs_input:
            return classifier
        preprocessing, note = choose_preset(classifier, images)
        return Classifier(
            name, loaded.network, preprocessing, loaded.origin, chosen_device, classifier.labels, [*notes, note]
        )


def _from_module(module: nn.Module) -> Loaded:
    network = copy.deepcopy(module.module if isinstance(module, nn.DataParallel) else module).cpu().float()
    origin = Origin("module", hash_state(network), save_state, native=not isinstance(network, torch.jit.ScriptModule))
    settings = getattr(network, "pretrained_cfg", {})
    # timm attaches these settings to every model it builds; with another head they are only defaults.
    if settings.get("num_classes", 0) != getattr(network, "num_classes", None):
        return Loaded(network, origin, Stated())
    stated = Stated(size=folders.declared_size(network)).over(folders.stated_by_timm(settings))
    return Loaded(
        network, origin, stated, ("What was not given about the input was taken from timm's pretrained_cfg.",)
    )


def _from_name(name: str, request: Request) -> Loaded:
    path = Path(name)
    if path.is_dir():
        return folders.load_folder(path, request)
    if path.is_file():
        limits.check(path.stat().st_size, limits.MODEL_BYTES, f"The size in bytes of {path}")
        if request.arch is None and path == folders.weights_file(path.parent):
            return folders.load_folder(path.parent, request)
        return _LOADERS.get(path.suffix.lower(), load_torch_file)(path, request)
    if not is_hub_name(name):
        raise UntrojanError(f"{name} does not exist; give a model file, a model folder or a Hugging Face name.")
    folder = folders.download(name, request.trust_code)
    loaded = folders.load_folder(folder, request)
    return replace(loaded, origin=replace(loaded.origin, revision=folder.name))


def _numbers(value: Any, keyword: str) -> Numbers | None:
    if value is None:
        return None
    with explained(
        f"{option(keyword, value)} is not understood", "give one number, or one for each channel with commas"
    ):
        parts = [float(part) for part in re.split(r"[,\s]+", value.strip("()[] "))] if isinstance(value, str) else value
        return tuple(torch.as_tensor(parts, dtype=torch.float64).view(-1).tolist())


def _size(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    with explained(f"{option('size', value)} is not understood", "give one number, or HEIGHTxWIDTH"):
        parts = re.split(r"[xX,]", value) if isinstance(value, str) else [value] if isinstance(value, int) else value
        height, width = map(int, parts * 2 if len(parts) == 1 else parts)
    limits.check(max(height, width), limits.INPUT_SIDE, option("size"))
    return height, width


def _labels(given: Sequence[str] | PathLike | None, stated: Stated, classes: int) -> Sequence[str] | None:
    if isinstance(given, str | os.PathLike):
        return read_labels(Path(given), classes)
    if given is not None and len(given) != classes:
        raise UntrojanError(f"There are {len(given)} labels, but the model has {classes} classes; give one for each.")
    return given or (stated.labels if stated.labels and len(stated.labels) == classes else None)
