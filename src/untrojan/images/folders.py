"""Images in a flat folder or in class folders."""

import os
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

from untrojan.core import limits
from untrojan.images.catalogue import Catalogue, Entry, spread
from untrojan.images.geometry import decode

ENDINGS = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")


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
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        names = sorted(name for name in names if name.lower().endswith(ENDINGS) and not name.startswith("."))
        total += len(names)
        limits.check(total, limits.IMAGE_FILES, f"The number of images in {root}")
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        found += (prefix + name for name in chance.sample(names, min(per_folder, len(names))))
    return found


def read_folder(root: Path, limit: int, seed: int) -> Catalogue:
    names = list_images(root, limit, seed)
    classes = _class_folders(names)
    chosen = spread(classes, limit, seed)
    entries = named_entries(root, [names[at] for at in chosen])
    return Catalogue([replace(entry, label=classes[at]) for entry, at in zip(entries, chosen, strict=True)])


def named_entries(root: Path, names: list[str]) -> list[Entry]:
    return [Entry(name, None, partial(decode, f"{root}/{name}")) for name in names]


def _class_folders(names: list[str]) -> list[str | None]:
    """Each image's folder at the first depth where the folders differ."""
    folders = {name.rpartition("/")[0] for name in names} - {""}
    paths = [folder.split("/") for folder in folders]
    depth = len(os.path.commonprefix(paths)) - (len(paths) == 1)  # noqa: RUF071 (compares lists of parts)
    class_of = {"/".join(parts): parts[depth] for parts in paths if depth < len(parts)}
    return [class_of.get(name.rpartition("/")[0]) for name in names]
