"""Reading PyTorch checkpoints and safetensors files. Nothing in one runs unless the user says so."""

import argparse
import io
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from numpy._core import multiarray
from safetensors.torch import load_file
from torch import Tensor

from untrojan.core import limits
from untrojan.core.errors import explained
from untrojan.core.options import option
from untrojan.formats.legacy_checkpoints import is_legacy, repacked
from untrojan.formats.loaded import Request, refuse_code
from untrojan.models.wrappers import FixedBatch

type State = dict[str, Tensor]
_MOST_CLASSES = 200  # that one pickled module is made of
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


class Inert:
    """Stands in for a class that a pickle names. It keeps the attributes, and refuses to be called."""

    def __init__(self, *_args: object) -> None:
        raise _Called(type(self).__name__)


class _Called(Exception):
    pass


def shards(path: Path) -> list[Path]:
    """The files that an index of sharded weights names, or just the file."""
    if not path.name.endswith(".index.json"):
        return [path]
    limits.check(path.stat().st_size, limits.TEXT_BYTES, f"The size in bytes of {path}")
    return [path.with_name(name) for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]


def read_checkpoint(path: Path, request: Request) -> Any:
    """What a file holds, or the joined state dict of an index's shards."""
    with explained(f"{path} cannot be read as a checkpoint", "check that it is complete, or download it again"):
        parts = shards(path)
        limits.check(sum(part.stat().st_size for part in parts), limits.MODEL_BYTES, f"The size in bytes of {path}")
        if parts == [path]:
            return _read(path, request)
        return {key: tensor for part in parts for key, tensor in _read(part, Request()).items()}


def _read(path: Path, request: Request) -> Any:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    members = _checked_members(path) if zipfile.is_zipfile(path) else []
    if path.suffix.lower() == ".pt2" or any(name.endswith("/constants.pkl") for name in members):
        if not request.trust_code:
            raise refuse_code(path, "a TorchScript or exported program")
        if path.suffix.lower() != ".pt2":
            return torch.jit._serialization.load(path, "cpu")  # torch has no public reader of TorchScript
        program = torch.export.load(path)
        return FixedBatch(program.module(), len(program.example_inputs[0][0]))
    if request.trust_code:
        try:
            return _unpickle(path, stand_ins=False)
        except Exception:  # it may need its own classes, which may not be installed either
            with suppress(ImportError, AttributeError):
                return torch.load(path, "cpu", weights_only=False)
    return _unpickle(path, stand_ins=request.arch is not None, trusted=request.trust_code)


def _checked_members(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        limits.check(sum(member.file_size for member in members), limits.MODEL_BYTES, "The unpacked size in bytes")
        # torch.load does not check them. Files saved without checksums hold zeros.
        if any(member.CRC for member in members) and (damaged := archive.testzip()):
            raise ValueError(f"the checksum of {damaged} is wrong")
    return [member.filename for member in members]


def _unpickle(path: Path, stand_ins: bool, trusted: bool = False) -> Any:
    """With `stand_ins`, every class that torch does not know to be harmless becomes an Inert one."""
    replaced: dict[str, type] = {}
    zipped = repacked(path) if is_legacy(path) else None
    while True:
        try:
            with torch.serialization.safe_globals([*_HARMLESS, *((kind, name) for name, kind in replaced.items())]):
                return torch.load(io.BytesIO(zipped) if zipped else path, "cpu", weights_only=True)
        except _Called as called:
            raise refuse_code(path, f"a call to {called}") from called
        except pickle.UnpicklingError as error:
            if not (wanted := re.search(r"GLOBAL (\S+)", str(error))):
                raise ValueError(
                    f"it is damaged, or pickled in a way that needs {option('trust_code', True)}"
                ) from error
            if stand_ins and wanted[1] not in replaced and len(replaced) < _MOST_CLASSES:
                replaced[wanted[1]] = type(wanted[1], (Inert,), {})
            elif trusted:
                raise ValueError(f"{wanted[1]} cannot be imported; add {option('arch')} to take its weights") from error
            else:
                raise refuse_code(
                    path, f"a pickled {wanted[1]}", f"add {option('arch')} to take only its weights, "
                ) from error
