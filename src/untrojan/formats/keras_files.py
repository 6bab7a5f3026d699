"""Keras files, run on Keras's torch backend."""

import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from untrojan.core import files, limits
from untrojan.core.errors import UntrojanError, explained, require
from untrojan.formats.loaded import Loaded, Request, Stated
from untrojan.formats.torch_files import refuse_code
from untrojan.models.origin import Origin
from untrojan.models.wrappers import ChannelsLastInput, input_layout

_RUNS_CODE = {"Lambda", "TorchModuleWrapper", "TFSMLayer", "__lambda__"}


class _Inference(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        with _keras().device(str(images.device)):
            return self.model(images, training=False)


def _keras() -> Any:
    os.environ["KERAS_BACKEND"] = "torch"
    keras = require("keras", "keras")
    if keras.backend.backend() != "torch":
        raise UntrojanError("Keras is already running on another backend; set KERAS_BACKEND=torch before importing it.")
    return keras


def load_keras(path: Path, request: Request) -> Loaded:
    with explained(
        f"{path} cannot be read as a Keras image classifier", "check that it is complete and holds a whole model"
    ):
        if (risky := _RUNS_CODE.intersection(_class_names(_config(path)))) and not request.trust_code:
            raise refuse_code(path, f"a {min(risky)} layer")
        model = _keras().saving.load_model(path, compile=False, safe_mode=not request.trust_code)
        sides = list(model.inputs[0].shape[1:])
        channels_last, channels, size = input_layout(sides)
    network = ChannelsLastInput(_Inference(model), len(sides) == 2) if channels_last else _Inference(model)
    origin = Origin("Keras", files.sha256(path), _save, (".keras", ".h5", ".hdf5"), native=False)
    return Loaded(network, origin, Stated(size=size, channels=channels))


def _config(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            limits.check(archive.getinfo("config.json").file_size, limits.TEXT_BYTES, "The size of the model's config")
            return json.loads(archive.read("config.json"))
    with require("h5py", "keras").File(path) as file:
        return json.loads(file.attrs["model_config"])


def _class_names(config: Any) -> Iterator[str]:
    if isinstance(config, dict):
        yield str(config.get("class_name"))
        config = list(config.values())
    for part in config if isinstance(config, list) else ():
        yield from _class_names(part)


def _save(network: nn.Module, path: Path) -> None:
    wrapper = next(module for module in network.modules() if isinstance(module, _Inference))
    wrapper.model.save(path)
