"""PyTorch checkpoints and safetensors files. A checkpoint is untrusted: nothing in it runs unless the user says so."""

import argparse
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from numpy._core import multiarray
from safetensors.torch import load_file
from torch import nn

from untrojan.core import files, limits
from untrojan.core.errors import UntrojanError, explained
from untrojan.core.options import option
from untrojan.formats import backdoorbench
from untrojan.formats.loaded import Loaded, Request, Stated
from untrojan.formats.weights import State, find_states, load_weights, save_state
from untrojan.models.origin import Origin
from untrojan.models.wrappers import FixedBatch

# Plain data that trainers store beside the weights.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLefdU"},
    *(
        (getattr(multiarray, name), f"numpy.{core}.multiarray.{name}")
        for name in ("_reconstruct", "scalar")
        for core in ("core", "_core")
    ),
    (PurePosixPath, "pathlib.PosixPath"),
    (PureWindowsPath, "pathlib.WindowsPath"),
    *(
        (OrderedDict, f"{module}.AttributeDict")
        for module in (
            "lightning.fabric.utilities.data",
            "lightning_fabric.utilities.data",
            "pytorch_lightning.utilities.parsing",
        )
    ),
]


def refuse_code(name: object, what: str) -> UntrojanError:
    return UntrojanError(
        f"{name} was not loaded, because it holds {what}, which can run code; "
        f"pass {option('trust_code', True)} if you trust its author, or ask for the weights as safetensors."
    )


def load_torch_file(path: Path, request: Request) -> Loaded:
    with explained(f"{path} cannot be read as a checkpoint", "check that it is complete, or download it again"):
        parts = shards(path)
        saved = read_state(parts) if parts != [path] else _read(path, request)
    sha256 = files.sha256(*parts)
    if isinstance(saved, dict) and backdoorbench.is_result(saved):
        return backdoorbench.load_result(saved, request, sha256, str(path))
    modules = [part for part in (saved.values() if isinstance(saved, dict) else [saved]) if isinstance(part, nn.Module)]
    if modules:
        network = modules[0].module if isinstance(modules[0], nn.DataParallel) else modules[0]
        native = not isinstance(network, torch.jit.ScriptModule | FixedBatch)
        return Loaded(network.float(), Origin("pickled module", sha256, save_state, native=native), Stated())
    if not (states := find_states(saved)):
        raise UntrojanError(f"{path} holds no weights; give a checkpoint with a state dict in it.")
    if request.arch is None:
        raise UntrojanError(
            f"{path} holds weights but no architecture; add {option('arch')}, as timm:NAME, "
            f"torchvision:NAME or FILE.py:FACTORY."
        )
    return load_weights(states, request.arch, request.stated, sha256, str(path))


def shards(path: Path) -> list[Path]:
    """The files that an index of sharded weights names, or just the file."""
    if not path.name.endswith(".index.json"):
        return [path]
    return [path.with_name(name) for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]


def read_state(parts: list[Path]) -> State:
    return {key: tensor for part in parts for key, tensor in _read(part, Request(None, Stated(), False)).items()}


def _read(path: Path, request: Request) -> Any:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    members = []
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = [member.filename for member in archive.infolist()]
            limits.check(
                sum(member.file_size for member in archive.infolist()), limits.MODEL_BYTES, "The unpacked size in bytes"
            )
            # torch.load does not check them. Files saved without checksums hold zeros.
            if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
                raise ValueError(f"the checksum of {damaged} is wrong")
    if path.suffix.lower() == ".pt2" or any(name.endswith("/constants.pkl") for name in members):
        if not request.trust_code:
            raise refuse_code(path, "a TorchScript or exported program")
        return _exported(path) if path.suffix.lower() == ".pt2" else torch.jit.load(path, "cpu")
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not request.trust_code:
            if wanted := re.search(r"GLOBAL (\S+)", str(error)):
                raise refuse_code(path, f"a pickled {wanted[1]}") from error
            raise ValueError(f"it is damaged, or pickled in a way that needs {option('trust_code', True)}") from error
    return torch.load(path, "cpu", weights_only=False)


def _exported(path: Path) -> nn.Module:
    program = torch.export.load(path)
    return FixedBatch(program.module(), len(program.example_inputs[0][0]))
