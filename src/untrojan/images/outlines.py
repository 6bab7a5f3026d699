"""The coarse shapes of images."""

from torch import Tensor
from torch.nn import functional as F

from untrojan.triggers.base import shrink


def outlines(pixels: Tensor) -> Tensor:
    """Of the first few images, as rows whose products are correlations."""
    coarse = shrink(pixels[:64], min(8, *pixels.shape[2:])).flatten(1)
    return F.normalize(coarse - coarse.mean(1, keepdim=True))


def likeness(pixels: Tensor) -> float:
    """The mean correlation of two images' outlines, in grey."""
    products = (shapes := outlines(pixels.mean(1, keepdim=True))) @ shapes.T
    return ((products.sum() - products.trace()) / (len(shapes) * (len(shapes) - 1))).item()
