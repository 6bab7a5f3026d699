"""Images in a flat folder or in class folders, on disk or in a zip file."""

import os
import random
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path

from torch import Tensor

from untrojan.core import limits
from untrojan.images.catalogue import Catalogue, Entry, spread
from untrojan.images.decoding import ENDINGS, decode

type Reader = Callable[[str, int | None], Tensor]
_SPLIT = re.compile(r"(\w+_)?(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval)([_ -]?(set|data))?", re.I)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def list_images(root: Path, per_folder: int = limits.IMAGE_FILES, seed: int = 0) -> list[str]:
    """Paths relative to `root`, at most `per_folder` from each folder. Hidden and stray files are passed over."""
    found: list[str] = []
    visited = set()
    total = 0
    chance = random.Random(seed)
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
        names = sorted(name for name in names if name.lower().endswith(ENDINGS) and not _is_hidden(name))
        total += len(names)
        limits.check(total, limits.IMAGE_FILES, f"The number of images in {root}")
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        found += (prefix + name for name in chance.sample(names, min(per_folder, len(names))))
    return found


def reader_of_folder(root: Path) -> Reader:
    return lambda name, enough: decode(root / name, enough)


def read_folder(root: Path, limit: int, seed: int) -> Catalogue:
    return _sampled(list_images(root, limit, seed), reader_of_folder(root), limit, seed)


def open_zip(path: Path) -> tuple[list[str], Reader]:
    archive = zipfile.ZipFile(path)  # closed when the reader is dropped

    def read(name: str, enough: int | None) -> Tensor:
        limits.check(archive.getinfo(name).file_size, 4 * limits.IMAGE_PIXELS, "The size in bytes of an image")
        return decode(BytesIO(archive.read(name)), enough)

    names = [name for name in sorted(archive.namelist()) if not any(map(_is_hidden, name.split("/")))]
    return [name for name in names if name.lower().endswith(ENDINGS)], read


def read_zip(path: Path, limit: int, seed: int) -> Catalogue:
    return _sampled(*open_zip(path), limit, seed)


def walk(names: list[str], read: Reader) -> Iterator[Entry]:
    return (Entry(name, label, partial(read, name)) for name, label in zip(names, _class_folders(names), strict=True))


def named_entries(root: Path, names: list[str]) -> list[Entry]:
    return [Entry(name, None, partial(decode, root / name)) for name in names]


def _sampled(names: list[str], read: Reader, limit: int, seed: int) -> Catalogue:
    classes = _class_folders(names)
    entries = [Entry(names[at], classes[at], partial(read, names[at])) for at in spread(classes, limit, seed)]
    return Catalogue(entries, all_labels=sorted({name for name in classes if name}))


def _class_folders(names: list[str]) -> list[str | None]:
    """Each image's folder at the first depth where the folders differ. Train, val and test are no classes."""
    folders = {name.rpartition("/")[0] for name in names}
    paths = {folder: [part for part in folder.split("/") if part] for folder in folders}
    while True:
        distinct = [list(parts) for parts in {tuple(parts) for parts in paths.values() if parts}]
        depth = len(os.path.commonprefix(distinct)) - (len(distinct) == 1)  # noqa: RUF071 (compares lists of parts)
        class_of = {folder: parts[depth] for folder, parts in paths.items() if depth < len(parts)}
        if not class_of or not all(map(_SPLIT.fullmatch, class_of.values())):
            return [class_of.get(name.rpartition("/")[0]) for name in names]
        paths = {folder: parts[depth + 1 :] for folder, parts in paths.items()}
