"""Keras files, run on Keras's torch backend."""

import json
import os
import pickle
import shutil
import zipfile
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor, nn

from untrojan.core import limits
from untrojan.core.errors import UntrojanError, explained, require
from untrojan.formats import keras2
from untrojan.formats.budget import WithinBudget, entries
from untrojan.formats.keras_in_torch import KerasInTorch
from untrojan.formats.loaded import Loaded, Request, Stated, refuse_code
from untrojan.formats.names import KERAS_ENDINGS
from untrojan.formats.weights import hashed
from untrojan.models.hooks import has_kernel
from untrojan.models.origin import Origin
from untrojan.models.wrappers import ChannelsLastInput, input_layout

_RUNS_CODE = {"Lambda", "TorchModuleWrapper", "TFSMLayer", "__lambda__"}


class _Inference(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # Keras does not tell torch about its layers, which could then not be named or read.
        self.layers = nn.ModuleList(filter(has_kernel, _leaves(model)))

    def forward(self, images: Tensor) -> Any:
        with _keras().device(str(images.device)):
            outputs = self.model(images, training=False)
        several = isinstance(outputs, list | tuple) and len(outputs) > 1
        return dict(zip(self.model.output_names, outputs, strict=True)) if several else outputs

    def in_torch(self) -> nn.Module:
        return KerasInTorch(self.model, list(self.layers), _keras().device).eval()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (pickle.dumps(self.model),)


def _leaves(layer: Any) -> list[Any]:
    return [leaf for inner in layer.layers for leaf in _leaves(inner)] if hasattr(layer, "layers") else [layer]


def _unpickled(model: bytes) -> _Inference:
    _keras()  # another process has not yet chosen the backend
    return _Inference(pickle.loads(model)).eval()


@cache
def _keras() -> Any:
    os.environ["KERAS_BACKEND"] = "torch"
    keras = require("keras", "keras")
    if keras.backend.backend() != "torch":
        raise UntrojanError("Keras is already running on another backend; set KERAS_BACKEND=torch before importing it.")

    @keras.saving.register_keras_serializable(*keras2.REVERSE.split(">"))
    class ReverseChannels(keras.layers.Layer):  # type: ignore[name-defined]
        def call(self, images: Any) -> Any:
            return keras.ops.flip(images, -1)

    return keras


def load_keras(path: Path, request: Request) -> list[Loaded]:
    with explained(
        f"{path} cannot be read as a Keras image classifier", "check that it is complete and holds a whole model"
    ):
        config, size, is_keras2 = _describe(path)
        kinds = {value for key, value in entries(config) if key.endswith("class_name")}
        if (risky := _RUNS_CODE & kinds) and not request.trust_code:
            raise refuse_code(path, f"a {min(risky)} layer")
        keras = _keras()
        with TemporaryDirectory() as scratch, WithinBudget(path, size, size // 16):
            readable = _modernised(path, config, Path(scratch)) if is_keras2 else path
            model = keras.saving.load_model(readable, compile=False, safe_mode=not request.trust_code)
        sides = list(model.inputs[0].shape[1:])
        channels_last, channels, input_size = input_layout(sides)
    network = ChannelsLastInput(_Inference(model), len(sides) == 2) if channels_last else _Inference(model)
    sha256, digests = hashed([path], [])
    save = partial(_save, path.resolve() if is_keras2 else None)
    origin = Origin("Keras", sha256, save, KERAS_ENDINGS, files=digests, native=False)
    return [Loaded(network, origin, Stated(size=input_size, channels=channels))]


def _describe(path: Path) -> tuple[Any, int, bool]:
    """The model's config, its unpacked size in bytes, and whether Keras 2 wrote it as HDF5."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            limits.check(size, limits.MODEL_BYTES, "The unpacked size in bytes")
            limits.check(archive.getinfo("config.json").file_size, limits.TEXT_BYTES, "The size of the model's config")
            return json.loads(archive.read("config.json")), size, False
    with require("h5py", "keras").File(path) as file:
        version = file.attrs.get("keras_version", "2")
        return json.loads(file.attrs["model_config"]), path.stat().st_size, version[:1] not in ("3", b"3")


def _modernised(path: Path, config: Any, folder: Path) -> Path:
    keras2.modernise(config)
    with require("h5py", "keras").File(shutil.copyfile(path, copy := folder / "model.h5"), "r+") as file:
        file.attrs["model_config"] = json.dumps(config)
    return copy


def _save(keras2_original: Path | None, network: nn.Module, path: Path) -> None:
    model = next(module for module in network.modules() if isinstance(module, _Inference)).model
    if keras2_original and path.suffix.lower() != ".keras":
        keras2.save_like(keras2_original, model, path)
    else:
        model.save(path)
