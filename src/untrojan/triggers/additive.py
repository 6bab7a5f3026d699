"""A pattern added to the image: watermarks, noise and sinusoids."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from untrojan.triggers.base import Trigger


@dataclass(frozen=True, eq=False)
class Additive(Trigger):
    delta: Tensor  # [N, C, H, W]

    family = "additive"
    strength_field = "delta"

    def __call__(self, images: Tensor) -> Tensor:
        return (images + self.delta).clamp(0, 1)


def sinusoid(down: Tensor, across: Tensor, phase: Tensor, shape: tuple[int, int, int]) -> Additive:
    """Grey waves of amplitude 1, with the given numbers of periods down and across the image."""
    channels, height, width = shape
    rows = torch.arange(height)[:, None] / height * down.view(-1, 1, 1, 1)
    columns = torch.arange(width) / width * across.view(-1, 1, 1, 1)
    return Additive(torch.sin(2 * math.pi * (rows + columns) + phase.view(-1, 1, 1, 1)).repeat(1, channels, 1, 1))
