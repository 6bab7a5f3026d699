"""Bringing any picture to the size and channels a model takes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from untrojan.core import limits
from untrojan.core.errors import UntrojanError
from untrojan.core.options import option

_LUMA = (0.299, 0.587, 0.114)
_MOST_ELONGATED = 100  # libraries scale the shorter side up, and the longer one with it
type Resizer = Callable[[Image.Image], Tensor]  # a library's own way from a picture to [C, H, W] in [0, 1]


@dataclass(frozen=True)
class Geometry:
    channels: int
    height: int
    width: int
    crop: float | None = None  # share of the shorter side that a centre crop keeps; None squashes the whole picture
    interpolation: str = "bilinear"
    resizer: Annotated[Resizer | None, Field(exclude=True)] = field(
        default=None, compare=False, repr=False
    )  # overrules those two

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise UntrojanError(f"Images have 1 or 3 channels, not {self.channels}; correct {option('channels')}.")
        if min(self.height, self.width) < 4:
            raise UntrojanError(f"{self.width}x{self.height} is too small for an image; correct {option('size')}.")
        limits.check(max(self.height, self.width), limits.INPUT_SIDE, "The side of the model's input")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def fit(self, picture: Tensor) -> Tensor:
        """[C, H, W] of any size to this shape. A picture that already has the size is taken as prepared."""
        height, width = picture.shape[1:]
        if (height, width) != (self.height, self.width) and self.resizer:
            limits.check(max(height, width) // min(height, width), _MOST_ELONGATED, "The ratio of a picture's sides")
            whole = picture if picture.dtype == torch.uint8 else (picture.clamp(0, 1) * 255).round().byte()
            as_pillow = Image.fromarray(whole.permute(1, 2, 0).squeeze(2).numpy())
            picture = self.resizer(as_pillow.convert("L" if self.channels == 1 else "RGB"))
        elif (height, width) != (self.height, self.width):
            if self.crop:
                zoom = min(height / self.height, width / self.width) * min(self.crop, 1)
                tall, wide = max(1, round(self.height * zoom)), max(1, round(self.width * zoom))
                picture = picture.narrow(1, (height - tall) // 2, tall).narrow(2, (width - wide) // 2, wide)
            mode = "bicubic" if self.interpolation == "bicubic" else "bilinear"
            picture = F.interpolate(picture[None], (self.height, self.width), mode=mode, antialias=True)[0]
        picture = picture / 255 if picture.dtype == torch.uint8 else picture.clamp(0, 1)
        if len(picture) > self.channels:
            picture = (picture * picture.new_tensor(_LUMA)[:, None, None]).sum(0, keepdim=True).clamp(0, 1)
        return picture.expand(self.shape)
