"""Triggered copies of images, matched to them by name."""

import os
from collections import defaultdict
from pathlib import Path, PurePosixPath

from torch import Tensor

from untrojan.core import limits
from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.images.catalogue import Catalogue
from untrojan.images.folders import list_images, named_entries
from untrojan.images.geometry import Geometry
from untrojan.images.imageset import Images, ImageSet, decoded, read_catalogue


class NoCopies(UntrojanError):
    """No triggered image belongs to a clean one."""


def with_copies(images: ImageSet, copies: Images, geometry: Geometry) -> tuple[ImageSet, Tensor]:
    """The images that have a copy, and their copies. Files match by path, else by name; other sources by row."""
    if isinstance(copies, str | os.PathLike) and Path(copies).is_dir():
        entries = named_entries(Path(copies), list_images(Path(copies)))
    else:
        entries = read_catalogue(copies, limits.IMAGE_FILES, 0).entries
    by_path, by_name = {}, defaultdict(list)
    for entry in entries:
        by_path[_without_ending(entry.name)] = entry
        by_name[PurePosixPath(entry.name).stem].append(entry)
    own_names = [PurePosixPath(name).stem for name in images.names]
    repeated = len(set(own_names)) < len(own_names)

    row_of, matched = {}, []
    for row, (name, stem) in enumerate(zip(images.names, own_names, strict=True)):
        unique = by_name[stem][0] if len(by_name[stem]) == 1 and not repeated else None
        if (copy := by_path.get(_without_ending(name), unique)) and copy.name not in row_of:
            row_of[copy.name] = row
            matched.append(copy)
    if not matched:
        raise NoCopies(
            f"No triggered image has the name of one in {option('images')}; give copies with the same file names."
        )
    triggered = decoded(Catalogue(matched), geometry, "the triggered images")
    return images.take([row_of[name] for name in triggered.names]), triggered.pixels


def _without_ending(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))
