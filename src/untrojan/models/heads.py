"""Heads that make a classifier of an embedding or multi-label model, so that all that judges classes can judge it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_ARRIVED = 0.5  # cosine with a point
_SHARPNESS = 8  # logits for each unit of cosine


def bearings(embeddings: Tensor, centre: Tensor) -> Tensor:
    """As seen from the clean images' mean. Some models' embeddings all point the same way to begin with."""
    return F.normalize(F.normalize(embeddings, dim=-1) - centre, dim=-1)


def switches(logits: Tensor) -> Tensor:
    """How firmly each label is on, and then how firmly each is off."""
    return torch.cat([logits, -logits], -1)


class AtAPoint(nn.Module):
    """Class 1 is the point, and class 0 anywhere else."""

    def __init__(self, centre: Tensor, point: Tensor) -> None:
        super().__init__()
        self.centre, self.point = nn.Buffer(centre), nn.Buffer(point)

    def cosines(self, embeddings: Tensor) -> Tensor:
        return bearings(embeddings, self.centre) @ self.point

    def forward(self, embeddings: Tensor) -> Tensor:
        return F.pad(_SHARPNESS * (self.cosines(embeddings) - _ARRIVED)[:, None], (1, 0))


class Switched(nn.Module):
    """Class k is the k-th of these `switches`, and class 0 none of them."""

    def __init__(self, columns: Tensor) -> None:
        super().__init__()
        self.columns = nn.Buffer(columns)

    def forward(self, logits: Tensor) -> Tensor:
        return F.pad(switches(logits)[:, self.columns], (1, 0))


class Prototypes(nn.Module):
    """Each class is a cluster of some images' outputs."""

    def __init__(self, outputs: Tensor, count: int) -> None:
        """By spherical k-means, from the first so many."""
        super().__init__()
        self.centre = nn.Buffer(F.normalize(outputs).mean(0))
        seen = bearings(outputs, self.centre)
        means = seen[torch.arange(count, device=seen.device) % len(seen)]
        for _ in range(10):
            means = F.normalize(means.index_add(0, (seen @ means.T).argmax(1), seen))
        self.means = nn.Buffer(means)

    def forward(self, outputs: Tensor) -> Tensor:
        return _SHARPNESS * bearings(outputs, self.centre) @ self.means.T
