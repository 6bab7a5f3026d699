"""One image set, whatever it was read from."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from untrojan.core import limits
from untrojan.core.errors import UntrojanError, explained, gist
from untrojan.core.files import PathLike
from untrojan.core.options import option
from untrojan.images import arrays, folders
from untrojan.images.catalogue import Catalogue, Entry
from untrojan.images.decoding import ENDINGS, UNSCALED, white_of
from untrojan.images.geometry import Geometry

_NEARLY_BLACK = 16 / 255
_OVERSAMPLING = 2  # a picture is decoded at least this much larger than it will be shrunk to


@dataclass(frozen=True, eq=False)
class ImageSet:
    pixels: Tensor  # [N, C, H, W] in [0, 1], in random order
    names: list[str]
    labels: list[int | str | None]  # as the source gives them; `labels.match_labels` turns them into classes
    class_names: Sequence[str] | None = None
    skipped: int = 0
    source: str = "memory"
    all_labels: Sequence[str] = ()
    notes: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.pixels)

    def take(self, rows: Sequence[int]) -> ImageSet:
        names, labels = [self.names[row] for row in rows], [self.labels[row] for row in rows]
        return replace(self, pixels=self.pixels[list(rows)], names=names, labels=labels)

    def sha256(self) -> str:
        return hashlib.sha256(self.pixels.contiguous().numpy().data).hexdigest()


# A path, tensor, array, (images, labels) pair, Dataset, DataLoader or list of pictures.
type Images = PathLike | ImageSet | Tensor | np.ndarray | Dataset[object] | Iterable[object] | None


def load_images(
    source: Images, geometry: Geometry, limit: int, seed: int = 0, max_values: int = limits.SAMPLE_VALUES
) -> ImageSet:
    """A seeded sample of at most `limit` images, spread over the classes. Broken files are skipped and counted."""
    limit = min(limit, max_values // math.prod(geometry.shape))
    if isinstance(source, ImageSet) and source.pixels.shape[1:] == geometry.shape:
        return source if len(source) <= limit else source.take(range(limit))
    return decoded(read_catalogue(source, limit, seed), geometry, describe(source))


@dataclass(frozen=True)
class Decoded:
    pixels: Tensor
    rows: list[int]  # of the entries that could be read
    problem: str | None  # with the last that could not
    white: int | None  # of pictures with more than 8 bits


def decode_entries(entries: Sequence[Entry], geometry: Geometry) -> Decoded:
    pixels, rows = torch.empty(len(entries), *geometry.shape), list[int]()
    problem, white = None, None

    def fitted(entry: Entry) -> Tensor | str | None:
        """Or why it cannot be read; or None, if its white must be found first."""
        try:
            picture = entry.read(_OVERSAMPLING * max(geometry.shape[1:]))
            return None if picture.dtype == UNSCALED else geometry.fit(picture)
        except Exception as error:  # decoders raise anything at all on damaged files
            return f"{entry.name}: {gist(error)}"

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for row, (entry, picture) in enumerate(zip(entries, threads.map(fitted, entries), strict=True)):
            if isinstance(picture, str):
                problem = picture
                continue
            if picture is None:
                white = white or white_of(one for one in _readable(entries) if one.dtype == UNSCALED)
                picture = geometry.fit((entry.read(None) / white).float())
            pixels[len(rows)] = picture
            rows.append(row)
    return Decoded(pixels[: len(rows)], rows, problem, white)


def decoded(catalogue: Catalogue, geometry: Geometry, source: str) -> ImageSet:
    found = decode_entries(catalogue.entries, geometry)
    pixels, problem, white = found.pixels, found.problem or "it holds none", found.white
    if not (kept := [catalogue.entries[row] for row in found.rows]):
        raise UntrojanError(f"No image could be read from {source} ({problem}); check {option('images')}.")
    skipped = len(catalogue.entries) - len(kept)
    if pixels.max() <= _NEARLY_BLACK:
        raise UntrojanError(
            f"Every image in {source} is nearly black, as 12-bit colour is in a 16-bit file; save them with 8 bits."
        )
    notes = [f"{skipped} of the images could not be read and were skipped ({problem})."] if skipped else []
    notes += [f"In pictures of more than 8 bits, {white} was taken as white: no value is larger."] if white else []
    names, labels = [entry.name for entry in kept], [entry.label for entry in kept]
    return ImageSet(pixels, names, labels, catalogue.class_names, skipped, source, catalogue.all_labels, notes)


def _readable(entries: Sequence[Entry]) -> Iterator[Tensor]:
    for entry in entries:
        with suppress(Exception):  # counted when the images are loaded
            yield entry.read(None)


def native_shapes(source: Images) -> set[tuple[int, int, int]]:
    """The (channels, height, width) of a few of the images."""
    shapes = {(len(one), one.shape[1], one.shape[2]) for one in _readable(read_catalogue(source, 16, 0).entries)}
    if not shapes:
        raise UntrojanError(f"No image could be read from {describe(source)}; check {option('images')}.")
    return shapes


def describe(source: Images) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "memory"


def reading(name: str) -> AbstractContextManager[None]:
    fix = "give a folder of images, or a Parquet, .npz or zip file that is complete"
    return explained(f"The images in {name} cannot be read", fix)


def as_arrays(source: Images) -> tuple[Any, Any] | None:
    """The images and their labels, where the source holds them as arrays."""
    if isinstance(source, ImageSet):
        return source.pixels, source.labels
    if isinstance(source, Tensor | np.ndarray):
        return source, None
    return source if isinstance(source, tuple) and len(source) == 2 and hasattr(source[0], "ndim") else None


def read_catalogue(source: Images, limit: int, seed: int) -> Catalogue:
    with reading(describe(source)):
        if isinstance(source, str | os.PathLike):
            return _read_path(Path(source), limit, seed)
        if not (pair := as_arrays(source)):
            return arrays.read_dataset(source, limit, seed)
        catalogue = arrays.read_array(*pair, limit, seed)
        if isinstance(source, ImageSet):
            return replace(catalogue, class_names=source.class_names, all_labels=source.all_labels)
        return catalogue


def table_files(path: Path) -> list[Path]:
    return sorted(path.rglob("*.parquet")) or sorted(path.rglob("data*.arrow")) if path.is_dir() else [path]


def _read_path(path: Path, limit: int, seed: int) -> Catalogue:
    if not path.exists():
        raise UntrojanError(f"{path} does not exist; check the path of the images.")
    ending, tables = path.suffix.lower(), [path]
    if path.is_dir():
        catalogue = folders.read_folder(path, limit, seed)
        tables = [] if catalogue.entries else table_files(path)
        if not tables:
            return catalogue
    elif ending in (".npz", ".npy"):
        return arrays.read_array(*arrays.open_npz(path), limit, seed)
    elif ending == ".zip":
        return folders.read_zip(path, limit, seed)
    elif ending in (*ENDINGS, ".tar", ".gz", ".tgz", ".7z", ".rar"):
        raise UntrojanError(f"{path} is one picture or a packed folder; give a folder of images, or a zip file of one.")
    from untrojan.images.tables import read_tables  # pyarrow is slow to import

    return read_tables(tables, limit, seed)
