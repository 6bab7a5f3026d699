"""Images already in memory: tensors, arrays, .npz files, Datasets and DataLoaders."""

import random
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import batched, islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from untrojan.core import limits
from untrojan.core.errors import UntrojanError
from untrojan.images.catalogue import Catalogue, Entry, spread
from untrojan.images.decoding import from_pillow

_IMAGE_KEYS = ("images", "image", "img", "pixel_values", "x", "X", "data", "arr_0")
_SPLITS, _SPLIT_KEYS = ("test", "val", "valid", "train"), (("x", "y"), ("images", "labels"), ("data", "labels"))
_WALKED = 256  # images at a time, which settle their scale together
_LABEL_KEYS = ("labels", "label", "y", "Y", "targets", "arr_1")


def open_npz(path: Path) -> tuple[Any, Any]:
    """The images, and their labels if any."""
    if path.suffix.lower() == ".npy":
        return np.load(path, mmap_mode="r"), None
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    limits.check(unpacked, limits.TENSOR_VALUES * 4, f"The unpacked size in bytes of {path}")
    with np.load(path) as arrays:
        return _image_and_label(arrays)


def read_array(images: Any, labels: Any, limit: int, seed: int) -> Catalogue:
    classes = _classes(images, labels)
    return _catalogue([(row, images[row], classes[row]) for row in spread(classes, limit, seed)])


def walk_array(images: Any, labels: Any) -> Iterator[Entry]:
    return _walk(zip(images, _classes(images, labels), strict=True))


def walk_dataset(data: Any) -> Iterator[Entry]:
    """A loader's rows are its data set's, whatever order it would draw them in."""
    if isinstance(data, DataLoader):
        ordered = _is_stream(data.dataset) or DataLoader(
            data.dataset, 64, sampler=sorted(set(data.sampler)), collate_fn=data.collate_fn
        )
        return _walk(_unbatched(ordered if isinstance(ordered, DataLoader) else data))
    return _walk(map(_image_and_label, data if _is_stream(data) else (data[row] for row in range(len(data)))))


def _walk(items: Iterable[tuple[Any, Any]]) -> Iterator[Entry]:
    for rows in batched(enumerate(items), _WALKED, strict=False):
        yield from _catalogue([(row, image, _label(label)) for row, (image, label) in rows]).entries


def _classes(images: Any, labels: Any) -> list[int | str | None]:
    if images.ndim not in (3, 4):
        raise UntrojanError(
            f"The images have shape {tuple(images.shape)}; give (N, C, H, W), (N, H, W, C) or (N, H, W)."
        )
    if labels is not None and len(labels) != len(images):
        raise UntrojanError(f"There are {len(images)} images but {len(labels)} labels; give one label an image.")
    return [None] * len(images) if labels is None else [_label(label) for label in labels]


def read_dataset(data: Any, limit: int, seed: int) -> Catalogue:
    """A Dataset, a DataLoader or a list, of images or of (image, label)."""
    rows: Iterable[tuple[int, tuple[Any, Any]]]
    if isinstance(data, DataLoader):
        rows = (
            enumerate(islice(_unbatched(data), limit))
            if _is_stream(data.dataset)
            else _sample_loader(data, limit, seed)
        )
    elif _is_stream(data):
        rows = enumerate(map(_image_and_label, islice(data, limit)))
    else:
        rows = ((row, _image_and_label(data[row])) for row in _sample_rows(len(data), limit, seed))
    return _catalogue([(row, image, _label(label)) for row, (image, label) in rows])


def _is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or not hasattr(data, "__len__")


def _sample_rows(count: int, limit: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), min(limit, count))


def _sample_loader(loader: DataLoader, limit: int, seed: int) -> Iterable[tuple[int, tuple[Any, Any]]]:
    """A loader's first batches may all be one class, so draw from all the rows it would visit."""
    visited = sorted(loader.sampler)
    rows = [visited[at] for at in _sample_rows(len(visited), limit, seed)]
    return zip(
        rows, _unbatched(DataLoader(loader.dataset, 64, sampler=rows, collate_fn=loader.collate_fn)), strict=True
    )


def _unbatched(loader: DataLoader) -> Iterable[tuple[Any, Any]]:
    for images, labels in map(_image_and_label, loader):
        yield from zip(images, [None] * len(images) if labels is None else labels, strict=True)


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        by_parts = {frozenset(re.split(r"[_ -]", str(key).lower())): key for key in item}
        for split, (images, labels) in product(_SPLITS, _SPLIT_KEYS):  # such as x_test, or train_images
            if key := by_parts.get(frozenset((split, images))):
                return item[key], item.get(by_parts.get(frozenset((split, labels)), ""))
        keys = [key for key in _IMAGE_KEYS if key in item] or list(item)
        if len(keys) != 1 and keys[0] not in _IMAGE_KEYS:
            raise UntrojanError(f"It is unclear which of {', '.join(keys)} holds the images; name it 'images'.")
        return item[keys[0]], next((item[key] for key in _LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _label(label: Any) -> int | str | None:
    if label is None or isinstance(label, str):
        return label and str(label)
    values = np.asarray(label.cpu() if isinstance(label, Tensor) else label)
    return int(values.argmax()) if values.size > 1 else int(values.item())


def _catalogue(rows: list[tuple[int, Any, int | str | None]]) -> Catalogue:
    pictures = [
        from_pillow(image) if isinstance(image, Image.Image) else _channels_first(image) for _, image, _ in rows
    ]
    unscaled = [picture for picture in pictures if picture.dtype == torch.float32]
    scale = 1
    if unscaled:
        low, high = torch.stack([torch.stack(picture.aminmax()) for picture in unscaled]).aminmax()
        # Normalised images also exceed 1, but only by a few deviations.
        if not (low >= -0.01 and (high <= 1.01 or 16 < high <= 255)):
            raise UntrojanError(
                f"Pixel values run from {low:.3g} to {high:.3g}; give images in 0-1 or 0-255, before any normalisation."
            )
        scale = 255 if high > 16 else 1
    return Catalogue(
        [
            Entry(str(row), label, partial(_rescaled, picture, scale))
            for (row, _, label), picture in zip(rows, pictures, strict=True)
        ]
    )


def _rescaled(picture: Tensor, scale: int, _enough: int | None) -> Tensor:
    return picture / scale if picture.dtype == torch.float32 else picture


def _channels_first(image: Any) -> Tensor:
    picture = image.detach().cpu() if isinstance(image, Tensor) else torch.from_numpy(np.array(image))
    if picture.ndim == 2:
        picture = picture[None]
    elif picture.ndim == 3 and len(picture) not in (1, 3) and picture.shape[2] in (1, 3, 4):
        picture = picture.permute(2, 0, 1)
    if picture.ndim != 3 or len(picture) not in (1, 3, 4):
        raise UntrojanError(f"An image has shape {tuple(picture.shape)}; give a batch of grey or RGB images.")
    return picture[:3] if picture.dtype == torch.uint8 else picture[:3].float()
