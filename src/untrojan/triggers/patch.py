"""A pattern laid over the image through a mask: stickers, scattered pixels and blends."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.triggers.base import Trigger


@dataclass(frozen=True, eq=False)
class Patch(Trigger):
    pattern: Tensor  # [N, C, H, W]
    mask: Tensor  # [N, 1, H, W], opacity

    family = "patch"
    strength_field = "mask"

    def __call__(self, images: Tensor) -> Tensor:
        return torch.lerp(images, self.pattern, self.mask.clamp(max=1))

    def placed(self, top: Tensor, left: Tensor, height: int, width: int) -> Patch:
        """These small stickers on a canvas of the given size, one for each top-left corner."""
        layers = F.pad(torch.cat([self.pattern, self.mask], 1), (0, 1, 0, 1))
        tall, wide = self.mask.shape[-2:]
        rows = torch.arange(height, device=top.device) - top[:, None]
        columns = torch.arange(width, device=top.device) - left[:, None]
        # Whatever lies outside the sticker reads its transparent padding.
        rows, columns = rows.clamp(-1, tall), columns.clamp(-1, wide)
        which = torch.arange(len(top), device=top.device) % len(layers)
        canvas = layers[which[:, None, None], :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
        return Patch(canvas[:, :-1], canvas[:, -1:])


@dataclass(frozen=True, eq=False)
class RoamingPatch(Patch):
    """A sticker smaller than the image, put at a new random place on each."""

    family = "roaming-patch"

    def __call__(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        top = torch.randint(height - self.mask.shape[-2] + 1, (count,), device=images.device)
        left = torch.randint(width - self.mask.shape[-1] + 1, (count,), device=images.device)
        return self.placed(top, left, height, width)(images)
