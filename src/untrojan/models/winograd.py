"""3x3 convolutions with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

PyTorch's own convolution already runs at a CPU's peak rate, so only less arithmetic is faster.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LEAST_CHANNELS = 64  # with fewer, the transforms cost more than they save
_TILES_PER_THREAD = 256  # more fall out of the cache


def _on_both_axes(*rows: list[float]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float32, device="cpu")
    return torch.kron(matrix, matrix)


_FROM_TILE = _on_both_axes(
    [4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1],
)  # fmt: skip
_FROM_KERNEL = _on_both_axes([6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]) / 24**2
_TO_TILE = _on_both_axes([1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1])


def _tiles(images: Tensor) -> tuple[int, int]:
    return -(-images.shape[2] // 4), -(-images.shape[3] // 4)


def _convolve(images: Tensor, kernels: Tensor, bias: Tensor | None, from_tile: Tensor, to_tile: Tensor) -> Tensor:
    """`kernels` is [36, inputs, outputs]: each 6x6 tile becomes 36 independent matrix products."""
    (count, channels, height, width), (down, across) = images.shape, _tiles(images)
    result = images.new_empty(count, down, 4, across, 4, kernels.shape[2])
    at_once = max(1, _TILES_PER_THREAD * torch.get_num_threads() // (down * across))
    for part, out in zip(images.permute(0, 2, 3, 1).split(at_once), result.split(at_once), strict=True):
        padded = F.pad(part, (0, 0, 1, 4 * across + 1 - width, 1, 4 * down + 1 - height))
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
        products = (from_tile @ tiles).view(36, -1, channels) @ kernels
        if bias is not None:
            products[7] += bias  # the one product that counts once towards every pixel
        out.copy_((to_tile @ products.view(36, -1)).view(4, 4, len(part), down, across, -1).permute(2, 3, 0, 4, 1, 5))
    return result.view(count, 4 * down, 4 * across, -1)[:, :height, :width].permute(0, 3, 1, 2)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
        ctx.kernels = kernels
        result = _convolve(images, kernels, bias, _FROM_TILE, _TO_TILE)
        # Autograd refuses an in-place ReLU on a view.
        return result.contiguous(memory_format=torch.channels_last).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # The gradient needs the kernels turned half round; turning the tiles instead saves a second copy of them.
        return _convolve(gradient, ctx.kernels.mT, None, _FROM_TILE.flip(1), _TO_TILE.flip(0)), None, None


class WinogradConv2d(nn.Conv2d):
    """For frozen weights on a CPU."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__(layer.in_channels, layer.out_channels, 3, padding=1, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self.kernels = (_FROM_KERNEL @ layer.weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, layer.in_channels, -1)

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        return (
            (layer.kernel_size, layer.stride, layer.dilation, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
            and layer.padding in ((1, 1), "same")
            and layer.padding_mode == "zeros"
            and min(layer.in_channels, layer.out_channels) >= _LEAST_CHANNELS
        )

    def forward(self, images: Tensor) -> Tensor:
        down, across = _tiles(images)
        if images[0, 0].numel() < 8 * down * across:  # the tiles would be mostly padding
            return super().forward(images)
        return _Convolution.apply(images, self.kernels, self.bias)
