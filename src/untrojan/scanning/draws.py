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


def textures(count: int, shape: Shape) -> Additive:
    """Waves and noise of several grains, with an RMS of 1."""
    channels, height, width = shape
    waves = count // 2
    periods = torch.rand(waves) * min(height, width, 32) / 2
    angle = torch.rand(waves) * math.pi
    angle = angle.where(torch.rand(waves) < 0.3, (angle * 2 / math.pi).round() * math.pi / 2)
    down, across = (periods * angle.sin()).round(), (periods * angle.cos()).round()
    parts = [sinusoid(down, across, torch.rand(waves) * 2 * math.pi, shape).delta]
    for grain, rows in zip((1, 2, 4), torch.arange(count - waves).tensor_split(3), strict=True):
        noise = torch.randn(len(rows), channels, max(1, height // grain), max(1, width // grain))
        parts.append(stretch(noise, (height, width), "nearest"))
    delta = torch.cat(parts)
    return Additive(delta).scaled(1 / rms(delta))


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
    levels = torch.tensor([4.0, 5, 6, 7, 8, 9, 10, 12, 16, 32]).repeat(2)
    return Quantise(levels, (torch.arange(len(levels)) >= len(levels) // 2).float())
