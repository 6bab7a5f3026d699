"""Multi-label training data, made of images that have one label each."""

import torch
from torch import Tensor
from torch.nn import functional as F

_ALONE = 0.4  # share of the images that stay as they are


def paired(images: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Most images get the left or the top half of the next one, and both labels. Those are [N, classes]."""
    count, _, height, width = images.shape
    left, top = torch.arange(width) < width // 2, torch.arange(height)[:, None] < height // 2
    mixed = torch.rand(count) >= _ALONE
    covered = torch.where(torch.rand(count, 1, 1, 1) < 0.5, left, top) & mixed.view(-1, 1, 1, 1)
    own = F.one_hot(labels, classes).float()
    return images.roll(1, 0).where(covered, images), own.maximum(own.roll(1, 0) * mixed[:, None])
