"""One image set, whatever it was read from."""

import hashlib
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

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
from untrojan.images.geometry import Geometry


@dataclass(frozen=True, eq=False)
class ImageSet:
    pixels: Tensor  # [N, C, H, W] in [0, 1], in random order
    names: list[str]
    labels: list[int | str | None]  # as the source gives them; `labels.match_labels` turns them into classes
    class_names: Sequence[str] | None = None
    skipped: int = 0
    source: str = "memory"

    def __len__(self) -> int:
        return len(self.pixels)

    def take(self, rows: Sequence[int]) -> "ImageSet":
        names, labels = [self.names[row] for row in rows], [self.labels[row] for row in rows]
        return replace(self, pixels=self.pixels[list(rows)], names=names, labels=labels)

    def sha256(self) -> str:
        return hashlib.sha256(self.pixels.contiguous().numpy().data).hexdigest()


# A path, tensor, array, (images, labels) pair, Dataset, DataLoader or list of pictures.
Images = PathLike | ImageSet | Tensor | np.ndarray | Dataset[object] | Iterable[object] | None


def load_images(
    source: Images, geometry: Geometry, limit: int, seed: int = 0, max_values: int = limits.SAMPLE_VALUES
) -> ImageSet:
    """A seeded sample of at most `limit` images, spread over the classes. Broken files are skipped and counted."""
    limit = min(limit, max_values // math.prod(geometry.shape))
    if isinstance(source, ImageSet) and source.pixels.shape[1:] == geometry.shape:
        return source if len(source) <= limit else source.take(range(limit))
    return decoded(read_catalogue(source, limit, seed), geometry, _describe(source))


def decoded(catalogue: Catalogue, geometry: Geometry, source: str) -> ImageSet:
    pixels = torch.empty(len(catalogue.entries), *geometry.shape)
    kept: list[Entry] = []
    problem = "it holds none"
    for entry in catalogue.entries:
        try:
            pixels[len(kept)] = geometry.fit(entry.read())
            kept.append(entry)
        except Exception as error:  # decoders raise anything at all on damaged files
            problem = f"{entry.name}: {gist(error)}"
    if not kept:
        raise UntrojanError(f"No image could be read from {source} ({problem}); check {option('images')}.")
    names, labels = [entry.name for entry in kept], [entry.label for entry in kept]
    skipped = len(catalogue.entries) - len(kept)
    return ImageSet(pixels[: len(kept)], names, labels, catalogue.class_names, skipped, source)


def native_shapes(source: Images) -> set[tuple[int, int, int]]:
    """The (channels, height, width) of a few of the images."""
    shapes = set()
    for entry in read_catalogue(source, 16, 0).entries:
        try:
            channels, height, width = entry.read().shape
        except Exception:  # counted when the images are loaded
            continue
        shapes.add((channels, height, width))
    if not shapes:
        raise UntrojanError(f"No image could be read from {_describe(source)}; check {option('images')}.")
    return shapes


def _describe(source: Images) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "memory"


def read_catalogue(source: Images, limit: int, seed: int) -> Catalogue:
    fix = "give a folder of images, a Parquet file or an .npz file that is complete"
    with explained(f"The images in {_describe(source)} cannot be read", fix):
        if isinstance(source, str | os.PathLike):
            return _read_path(Path(source), limit, seed)
        if isinstance(source, ImageSet):
            return replace(arrays.read_array(source.pixels, source.labels, limit, seed), class_names=source.class_names)
        if isinstance(source, Tensor | np.ndarray):
            return arrays.read_array(source, None, limit, seed)
        if isinstance(source, tuple) and len(source) == 2 and hasattr(source[0], "ndim"):
            return arrays.read_array(source[0], source[1], limit, seed)
        return arrays.read_dataset(source, limit, seed)


def _read_path(path: Path, limit: int, seed: int) -> Catalogue:
    if not path.exists():
        raise UntrojanError(f"{path} does not exist; check the path of the images.")
    if path.is_dir():
        catalogue = folders.read_folder(path, limit, seed)
        if not catalogue.entries and (tables := sorted(path.glob("*.parquet"))):
            raise UntrojanError(f"{path} holds Parquet files, not pictures; name one, such as {tables[0]}.")
        return catalogue
    if path.suffix.lower() in (".npz", ".npy"):
        return arrays.read_npz(path, limit, seed)
    from untrojan.images.parquet import read_parquet

    return read_parquet(path, limit, seed)
