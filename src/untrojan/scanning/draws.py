"""Random triggers of each family, for probing."""

import math

import torch
from torch import Tensor

from untrojan.triggers import Additive, Filter, Patch, Quantise, Warp
from untrojan.triggers.additive import sinusoid
from untrojan.triggers.base import stretch

Shape = tuple[int, int, int]
STICKER_CELLS = 4
WARP_GRID = 6


def rms(values: Tensor) -> Tensor:
    """One figure for each entry of the leading dimension."""
    return values.flatten(1).square().mean(1).sqrt().clamp_min(1e-12)


def stickers(count: int, shape: Shape) -> Patch:
    """Squares an eighth of the image wide: black and white, coloured or solid; edges and corners favoured."""
    channels, height, width = shape
    side = max(2, round(min(height, width) / 8))
    cells = torch.rand(count, channels, STICKER_CELLS, STICKER_CELLS).round()
    kind = torch.rand(count, 1, 1, 1)
    cells = cells.where(kind > 0.45, cells[:, :1])
    cells = cells.where((kind > 0.15) & (kind < 0.85), cells[:, :, :1, :1])
    pattern = stretch(cells, (side, side), "nearest")

    def places(room: int) -> Tensor:
        edge = (torch.rand(count).square() * side).long().clamp(max=room)
        edge = edge.where(torch.rand(count) < 0.5, room - edge)
        return edge.where(torch.rand(count) < 0.45, torch.randint(room + 1, (count,)))

    return Patch(pattern, torch.ones(count, 1, side, side)).placed(
        places(height - side), places(width - side), height, width
    )


def warps(count: int, shape: Shape) -> Warp:
    """Smooth fields with an RMS of one pixel."""
    field = stretch(torch.randn(count, 2, 4, 4), (WARP_GRID, WARP_GRID))
    return Warp(field).scaled(2 / shape[1] / rms(field))


def filters(count: int, shape: Shape) -> Filter:
    """Tints, contrast changes, blurring and sharpening."""
    channels = shape[0]
    matrix = torch.randn(count, channels, channels + 2)
    matrix[..., -2] *= 0.4
    matrix[..., -1] = torch.randn(count, 1) * 6 * (torch.rand(count, 1) < 0.2)
    return Filter(matrix)


def quantisations() -> Quantise:
    """Coarser ones than these make clean models answer with one class too."""
    rounded, dithered = (6.0, 7, 8, 9, 10, 12, 16, 32), (8.0, 16, 32)
    return Quantise(torch.tensor([*rounded, *dithered]), torch.tensor([0.0] * len(rounded) + [1.0] * len(dithered)))


def waves(shape: Shape) -> Additive:
    """Stripes of amplitude 1, across and down, in four phases."""
    periods, upright, phase = torch.cartesian_prod(torch.arange(2.0, 11), torch.arange(2.0), torch.arange(4.0)).T
    return sinusoid(periods * (1 - upright), periods * upright, phase * math.pi / 2, shape)
