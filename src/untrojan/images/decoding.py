"""From a picture's file to its pixels."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from untrojan.core import limits
from untrojan.core.errors import UntrojanError, require

_HEIF = (".heic", ".heif")
ENDINGS = (
    ".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm",
    *_HEIF,
    ".jxl", ".dcm", ".dng", ".exr",  # cannot be read, but are counted
)  # fmt: skip
UNSCALED = torch.float64  # the type of a picture with more than 8 bits, whose white only the whole set tells
_WHITES = (1, 255, 1023, 4095, 16383, 65535)


def decode(file: Path | IO[bytes], enough: int | None) -> Tensor:
    if isinstance(file, Path) and file.suffix.lower() in _HEIF:
        require("pillow_heif", "heic").register_heif_opener()
    with Image.open(file) as picture:
        limits.check(picture.width * picture.height, limits.IMAGE_PIXELS, "The number of pixels in an image")
        if enough:  # a JPEG can be decoded at a half, a quarter or an eighth of its size
            picture.draft(None, (enough, enough))
        return from_pillow(picture)


def from_pillow(picture: Image.Image) -> Tensor:
    """Upright [1 or 3, H, W], as bytes or UNSCALED."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):  # Pillow's own conversion clips these
        return torch.from_numpy(np.array(picture, np.float64))[None]
    pixels = np.array(picture.convert("L" if picture.mode in ("1", "L", "LA") else "RGB"))
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def white_of(pictures: Iterable[Tensor]) -> int:
    """The smallest usual range that holds all these UNSCALED pictures."""
    low, high = torch.stack([torch.stack(picture.aminmax()) for picture in pictures]).aminmax()
    if not (low >= -0.01 and high <= _WHITES[-1]):
        raise UntrojanError(f"The pictures' values run from {low:.3g} to {high:.3g}; save them with 8 or 16 bits.")
    return next(white for white in _WHITES if high <= white + 0.01)
