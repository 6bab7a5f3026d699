"""Moving pixels along a smooth field."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.triggers.base import Trigger, stretch


@dataclass(frozen=True, eq=False)
class Warp(Trigger):
    field: Tensor  # [N, 2, h, w]: (x, y) offsets, where the image spans -1 to 1; stretched to the image's size

    family = "warp"
    strength_field = "field"

    def __call__(self, images: Tensor) -> Tensor:
        size = images.shape[-2:]
        grid = (_identity(size[0], size[1], images.device) + stretch(self.field, size)).permute(0, 2, 3, 1)
        return F.grid_sample(images, grid.expand(len(images), -1, -1, -1), padding_mode="border", align_corners=True)


def _identity(height: int, width: int, device: torch.device) -> Tensor:
    steps = (torch.linspace(-1, 1, count, device=device) for count in (width, height))
    return torch.stack(torch.meshgrid(*steps, indexing="xy"))


def rotation(degrees: Tensor, height: int, width: int) -> Warp:
    x, y = _identity(height, width, degrees.device)
    angle = degrees.deg2rad().view(-1, 1, 1)
    aspect = (width - 1) / (height - 1)  # both sides span -1 to 1
    across, down = x * angle.cos() - y * angle.sin() / aspect, x * angle.sin() * aspect + y * angle.cos()
    return Warp(torch.stack([across - x, down - y], 1))
