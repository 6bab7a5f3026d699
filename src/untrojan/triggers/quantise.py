"""Fewer colour levels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from untrojan.triggers.base import Trigger

_BAYER = ((0, 8, 2, 10), (12, 4, 14, 6), (3, 11, 1, 9), (15, 7, 13, 5))


@dataclass(frozen=True, eq=False)
class Quantise(Trigger):
    levels: Tensor  # [N]
    dither: Tensor  # [N]: 0 rounds, 1 dithers

    family = "quantise"

    def __call__(self, images: Tensor) -> Tensor:
        steps = self.levels.view(-1, 1, 1, 1) - 1
        rows, columns = (torch.arange(count, device=images.device) % 4 for count in images.shape[-2:])
        offsets = (images.new_tensor(_BAYER)[rows][:, columns] - 7.5) / 16
        return ((images * steps + self.dither.view(-1, 1, 1, 1) * offsets).round() / steps).clamp(0, 1)
