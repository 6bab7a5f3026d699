"""The coarse shapes of images."""

from torch import Tensor
from torch.nn import functional as F

from untrojan.triggers.base import shrink


def outlines(pixels: Tensor) -> Tensor:
    """Of the first few images, as rows whose products are correlations."""
    return F.normalize(_coarse(pixels))


def likeness(pixels: Tensor) -> float:
    """The mean correlation of two images' outlines, in grey."""
    products = (shapes := outlines(pixels.mean(1, keepdim=True))) @ shapes.T
    return ((products.sum() - products.trace()) / (len(shapes) * (len(shapes) - 1))).item()


def variety(pixels: Tensor) -> float:
    """What is left of their coarse shapes in grey, beside the one that they have most in common."""
    coarse = _coarse(pixels.mean(1, keepdim=True))
    common = F.normalize(coarse.mean(0), dim=0)
    return (coarse - (coarse @ common)[:, None] * common).norm(dim=1).mean().item()


def _coarse(pixels: Tensor) -> Tensor:
    coarse = shrink(pixels[:64], min(8, *pixels.shape[2:])).flatten(1)
    return coarse - coarse.mean(1, keepdim=True)
