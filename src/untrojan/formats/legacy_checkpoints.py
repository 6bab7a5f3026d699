"""Checkpoints from before PyTorch 1.6, which torch reads only by running them.

They are repacked, with nothing unpickled, into the zip format that torch can read safely.
"""

import io
import mmap
import pickle
import pickletools
import zipfile
from pathlib import Path
from typing import Any

import torch

_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_HEADERS = 3  # pickles: the magic number, the protocol and the system
_PUTS, _GETS = ("BINPUT", "LONG_BINPUT"), ("BINGET", "LONG_BINGET")


def is_legacy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def repacked(path: Path) -> bytes:
    packed = io.BytesIO()
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream,  # a read never allocates more than is there
        zipfile.ZipFile(packed, "w") as archive,
    ):
        for _ in range(_HEADERS):
            _strings(stream)
        content, item_sizes = _content(stream)
        archive.writestr("archive/data.pkl", content)
        archive.writestr("archive/version", "3\n")
        for key in _strings(stream):
            size = int.from_bytes(stream.read(8), "little") * item_sizes[key]
            if size > len(stream) - stream.tell():
                raise ValueError("it ends too early")
            archive.writestr(f"archive/data/{key}", stream.read(size))
    return packed.getvalue()


def _strings(stream: Any) -> list[str]:
    """Those of the next pickle."""
    return [argument for _, argument, _ in pickletools.genops(stream) if isinstance(argument, str)]


def _content(stream: Any) -> tuple[bytes, dict[str, int]]:
    """The next pickle, with its storages named as in a zip file, and the bytes an item of each storage."""
    pushed: list[tuple[Any, Any]] = []  # each instruction's argument, and its position
    memo, item_sizes, parts, start = {}, {}, [], stream.tell()
    for instruction, argument, position in pickletools.genops(stream):
        if instruction.name in _PUTS:
            memo[argument] = pushed[-1][0]
            continue
        if instruction.name == "BINPERSID" and pushed[-7][0] == "storage":
            # ("storage", type, key, device, length, None) loses its last member.
            (kind, _), (key, _), _, _, (_, last), _ = pushed[-6:]
            item_sizes[key] = _item_size(kind.split()[-1])
            parts.append(stream[start:last])
            start = last + len(pickle.NONE)
        pushed = [*pushed[-6:], (memo[argument] if instruction.name in _GETS else argument, position)]
    return b"".join([*parts, stream[start : stream.tell()]]), item_sizes


def _item_size(storage: str) -> int:
    return 1 if storage == "UntypedStorage" else torch.serialization.StorageType(storage).dtype.itemsize
