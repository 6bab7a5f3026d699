"""Hashing inputs, and writing outputs whole or not at all."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option

type PathLike = str | os.PathLike[str]


def sha256(*paths: Path) -> str:
    """The hash of one file, or the hash of several files' hashes."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return joined_hash(digests)


def joined_hash(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


@contextmanager
def _scratch(folder: Path, purpose: str) -> Iterator[Path]:
    """A hidden folder for drafts. Those that a killed run left for the same purpose go first."""
    prefix = f".partial-{hashlib.sha256(os.fsencode(purpose)).hexdigest()[:12]}-"
    folder.mkdir(parents=True, exist_ok=True)
    for left in folder.glob(f"{prefix}*"):
        shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as scratch:
        yield Path(scratch)


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A path to write a file or folder to, which becomes `destination` only if the block finishes."""
    destination = destination.resolve()
    with _scratch(destination.parent, destination.name) as scratch:
        yield (draft := scratch / destination.name)
        if draft.exists():
            draft.replace(destination)


@contextmanager
def staged_in(folder: Path, last: str) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` once all are written. The one named `last` marks the end."""
    with _scratch(folder, last) as scratch:
        yield scratch
        for draft in sorted(scratch.iterdir(), key=lambda path: path.name == last):
            draft.replace(folder / draft.name)


def write(destination: Path, content: str | bytes) -> None:
    with staged(destination) as draft:
        draft.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def refuse_existing(destination: Path) -> None:
    """Models are never overwritten: the old one may be somebody's only copy."""
    if destination.is_file() or (destination.is_dir() and any(destination.iterdir())):
        raise UntrojanError(f"{destination} already exists; choose another {option('out')} or remove it.")


def refuse_overwrite(outputs: Iterable[Path], inputs: Iterable[object]) -> None:
    given = {Path(item).resolve() for item in inputs if isinstance(item, str | os.PathLike)}
    for output in outputs:
        if output.resolve() in given:
            raise UntrojanError(
                f"{output} is one of the inputs and would be overwritten; choose another {option('out')}."
            )
