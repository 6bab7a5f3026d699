"""Depthwise convolutions whose gradient is a convolution too. On a CPU, PyTorch's own is slow in bfloat16."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, layer: DepthwiseConv2d) -> Tensor:
        ctx.layer, ctx.shape = layer, images.shape
        return nn.Conv2d.forward(layer, images)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer, spread = ctx.layer, gradient
        side, padding = layer.kernel_size[0], layer.padding[0]
        if layer.stride != (1, 1):  # as if it were 1, and the other outputs unused
            shape = (*ctx.shape[:2], *(length + 2 * padding - side + 1 for length in ctx.shape[2:]))
            spread = torch.empty(shape, dtype=gradient.dtype, memory_format=torch.channels_last).zero_()
            spread[..., :: layer.stride[0], :: layer.stride[1]] = gradient
        return F.conv2d(spread, layer.weight.flip(2, 3), None, 1, side - 1 - padding, 1, layer.groups), None


class DepthwiseConv2d(nn.Conv2d):
    """For frozen weights."""

    def __init__(self, layer: nn.Conv2d) -> None:
        sides: dict[str, Any] = {name: getattr(layer, name) for name in ("kernel_size", "stride", "padding")}
        super().__init__(layer.groups, layer.groups, **sides, groups=layer.groups, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        return (
            1 < layer.groups == layer.in_channels == layer.out_channels
            and layer.kernel_size[0] == layer.kernel_size[1]
            and layer.padding in [(padding, padding) for padding in range(layer.kernel_size[0])]
            and (layer.dilation, layer.padding_mode) == ((1, 1), "zeros")
        )

    def forward(self, images: Tensor) -> Tensor:
        return _Convolution.apply(images, self)
