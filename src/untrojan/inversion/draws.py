"""Random triggers of each family, for screening."""

import torch
from torch import Tensor

from untrojan.triggers import Filter, Patch, Trigger, Warp
from untrojan.triggers.base import stretch

type Shape = tuple[int, int, int]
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


def beside_the_object(stickers: Trigger) -> Tensor:
    """Which stickers leave the middle of the image free."""
    mask = stickers.tensors()["mask"]
    height, width = mask.shape[-2:]
    return ~mask[..., height // 4 : -height // 4, width // 4 : -width // 4].flatten(1).any(1)
