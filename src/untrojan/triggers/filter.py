"""A small convolution of the image added to it: colour filters, blurring and sharpening."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from untrojan.triggers.base import Trigger


@dataclass(frozen=True, eq=False)
class Filter(Trigger):
    matrix: Tensor  # [N, C, C + 2]: weights on the centred colours, on 1, and on the channel's own fine detail

    family = "filter"
    strength_field = "matrix"

    def __call__(self, images: Tensor) -> Tensor:
        mixed = (self.matrix[..., :-2] @ (images.flatten(2) - 0.5)).view(images.shape)
        detail = images - F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
        offset, sharpness = self.matrix[..., -2, None, None], self.matrix[..., -1, None, None]
        return (images + mixed + offset + sharpness * detail).clamp(0, 1)
