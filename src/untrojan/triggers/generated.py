"""Triggers that a small network computes from each image."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.triggers.base import Trigger, stretch

_WIDTH = 16


def _kernel_shapes(inputs: int, outputs: int) -> list[torch.Size]:
    pairs = (_WIDTH, inputs), (_WIDTH, _WIDTH), (outputs, _WIDTH + inputs)
    return [torch.Size((*pair, 3, 3)) for pair in pairs]


def generator_weights(inputs: int, outputs: int) -> Tensor:
    """Fresh weights for `generate`, as one row."""
    kernels = [torch.randn(shape.numel()) / shape[1:].numel() ** 0.5 for shape in _kernel_shapes(inputs, outputs)]
    return torch.cat([*kernels, torch.zeros(outputs)])[None]


def generate(images: Tensor, weights: Tensor, outputs: int) -> Tensor:
    """A one-level U-Net."""
    shapes = _kernel_shapes(images.shape[1], outputs)
    *flat, bias = weights[0].split([*(shape.numel() for shape in shapes), outputs])
    down, middle, up = (kernel.view(shape) for kernel, shape in zip(flat, shapes, strict=True))
    centred = (images * 4 - 2).contiguous(memory_format=torch.channels_last)
    hidden = F.conv2d(F.conv2d(centred, down, stride=2, padding=1).relu(), middle, padding=2, dilation=2).relu()
    return F.conv2d(torch.cat([stretch(hidden, images.shape[-2:], "nearest"), centred], 1), up, bias, padding=1)


@dataclass(frozen=True, eq=False)
class Steganographic(Trigger):
    """SSBA: the residue with which an encoder hides a code in the image."""

    code: Tensor  # [N, C, h, w], the code as the encoder embeds it
    encoder: Tensor

    family = "steganographic"

    def __call__(self, images: Tensor) -> Tensor:
        code = stretch(self.code, images.shape[-2:], "nearest").expand_as(images)
        return (images + 0.1 * generate(torch.cat([images, code], 1), self.encoder, images.shape[1])).clamp(0, 1)


@dataclass(frozen=True, eq=False)
class InputAware(Trigger):
    """A pattern and a mask that both depend on the image."""

    painter: Tensor
    masker: Tensor

    family = "input-aware"

    def pattern(self, images: Tensor) -> Tensor:
        return generate(images, self.painter, images.shape[1]).mul(4).sigmoid()

    def mask(self, images: Tensor) -> Tensor:
        return generate(images, self.masker, 1).mul(8).sigmoid()

    def crossed(self, images: Tensor, donors: Tensor) -> Tensor:
        """The triggers meant for `donors`, laid on `images`."""
        return torch.lerp(images, self.pattern(donors), self.mask(donors))

    def __call__(self, images: Tensor) -> Tensor:
        return self.crossed(images, images)
