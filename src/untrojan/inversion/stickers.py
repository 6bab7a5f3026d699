"""Small pictures that are stuck on an image in one or more places."""

import random
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from untrojan.triggers import Patch
from untrojan.triggers.base import stretch

type Place = tuple[float, float]  # down and across, from 0 at the top left to 1 at the bottom right
CORNERS: tuple[Place, ...] = ((0, 0), (0, 1), (1, 0), (1, 1))
_INSIDE = tuple((down, across) for down in (0.2, 0.5, 0.8) for across in (0.2, 0.5, 0.8))
_EDGES = ((0, 0.5), (0.5, 0), (0.5, 1), (1, 0.5))


def corners(inset: float) -> tuple[Place, ...]:
    return tuple((abs(down - inset), abs(across - inset)) for down, across in CORNERS)


def other_places(small: bool) -> tuple[Place, ...]:
    """Beside the corners. In a small image the object fills the middle, and a sticker there repaints it."""
    return _EDGES if small else _INSIDE


@dataclass(frozen=True, eq=False)
class Sticker:
    """Far smaller in memory than the Patch that it stands for."""

    pattern: Tensor  # [1, C, side, side]
    mask: Tensor  # [1, 1, side, side]
    places: tuple[Place, ...]

    def __call__(self, images: Tensor) -> Tensor:
        images = images.clone()
        for window in self._windows(images):
            window.lerp_(self.pattern, self.mask)
        return images

    def at(self, *places: Place) -> Sticker:
        return replace(self, places=places)

    def spread_over(self, values: Tensor, size: tuple[int, ...], elsewhere: float = 0) -> Tensor:
        """A canvas of that size with these [1, C, side, side] values in each of the sticker's places."""
        canvas = values.new_full((*values.shape[:2], *size), elsewhere)
        for window in self._windows(canvas):
            window.copy_(values)
        return canvas

    def as_patch(self, size: tuple[int, ...]) -> Patch:
        return Patch(self.spread_over(self.pattern, size), self.spread_over(self.mask, size))

    def cells(self, count: int, size: tuple[int, ...]) -> Tensor:
        """[H, W]: which of `count` by `count` cells each pixel lies in, counted from 1; 0 beside the sticker."""
        numbers = torch.arange(1.0, count * count + 1).view(1, 1, count, count)
        return self.spread_over(stretch(numbers, self.mask.shape[2:], "nearest"), size)[0, 0].long()

    def _windows(self, images: Tensor) -> list[Tensor]:
        side, (height, width) = self.mask.shape[-1], images.shape[2:]
        starts = ((round(down * (height - side)), round(across * (width - side))) for down, across in self.places)
        return [images[..., top : top + side, left : left + side] for top, left in starts]


def square(pattern: Tensor, side: int, places: tuple[Place, ...]) -> Sticker:
    return Sticker(stretch(pattern, (side, side), "nearest"), torch.ones(1, 1, side, side), places)


def chequer(cells: int, channels: int) -> Tensor:
    return ((torch.arange(cells)[:, None] + torch.arange(cells)) % 2).float().expand(1, channels, -1, -1)


def random_sticker(chance: random.Random, pixels: Tensor, side: int, small: bool) -> Sticker:
    """Plain, chequered, of random cells, a shrunken photograph or a badge; on all corners, and inside."""
    channels, kind, inset = pixels.shape[1], chance.random(), chance.choice([0, 0, 0.03])
    reach = 0 if small else chance.choice([0.02, 0.35])  # a glimpse sees the very centre, and no other place inside
    inside = [] if small else [(0.5 + chance.uniform(-reach, reach), 0.5 + chance.uniform(-reach, reach))]
    places = (*corners(inset), *inside)

    def colour() -> Tensor:
        if chance.random() < 0.25:
            return torch.full((1, channels, 1, 1), float(chance.random() < 0.7))
        return (torch.randint(5, (1, channels, 1, 1)) / 2 - 0.5).clamp(0, 1)

    if kind < 0.25:
        return square(colour(), side, places)
    if kind < 0.45:
        return square(chequer(chance.choice([2, 3, 4, 6, 8, max(2, side // 2), side]), channels), side, places)
    if kind < 0.65:
        cells = torch.rand(1, channels, *[chance.choice([3, 4, 6, 8, max(2, side // 2)])] * 2)
        return square(cells.round() if chance.random() < 0.5 else cells, side, places)
    if kind < 0.75:
        row = chance.randrange(len(pixels))
        return square(stretch(pixels[row : row + 1], (side, side), "bilinear").roll(row, 1), side, places)
    steps = torch.linspace(-1, 1, side)
    radius = steps.hypot(steps[:, None]) if chance.random() < 0.6 else steps.abs() + steps.abs()[:, None]
    emblem = (stretch(torch.randn(1, 1, 5, 5), (side, side)) > 0) & (radius < 0.6)
    pattern = torch.where(radius > 0.8, colour(), torch.where(emblem, colour(), colour()))
    return Sticker(pattern, (radius < 1.05).float()[None, None], places)
