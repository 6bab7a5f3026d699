"""What all trigger families have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True, eq=False)
class Trigger(ABC):
    """A record of tensors that changes images.

    Every field has a leading dimension: 1 for a single trigger, which applies to all images, or N for a
    stack of triggers, of which the i-th applies to the i-th image.
    """

    family: ClassVar[str]
    strength_field: ClassVar[str | None] = None

    @abstractmethod
    def __call__(self, images: Tensor) -> Tensor:
        """[N, C, H, W] in [0, 1] to the same."""

    def tensors(self) -> dict[str, Tensor]:
        return dict(vars(self))

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(tensor) for name, tensor in self.tensors().items()})

    def __len__(self) -> int:
        return len(next(iter(self.tensors().values())))

    def __getitem__(self, index: int | slice | Tensor) -> Self:
        rows = [index] if isinstance(index, int) else index
        return self.map(lambda tensor: tensor[rows])

    def each(self, times: int) -> Self:
        """Every trigger of the stack `times` in a row, to meet that many images."""
        return self.map(lambda tensor: tensor.repeat_interleave(times, 0))

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda tensor: tensor.detach().to(device))

    def scaled(self, strength: Tensor) -> Self:
        """Weaker or stronger by one factor per trigger. Families with no such dial stay as they are."""
        if self.strength_field is None:
            return self
        value = getattr(self, self.strength_field)
        return replace(self, **{self.strength_field: value * strength.view(-1, *[1] * (value.ndim - 1))})

    @classmethod
    def stack(cls, triggers: Sequence[Self]) -> Self:
        return cls(**{name: torch.cat([getattr(one, name) for one in triggers]) for name in triggers[0].tensors()})


def stretch(grid: Tensor, size: Sequence[int], mode: str = "bicubic") -> Tensor:
    """A coarse grid at the images' size."""
    if grid.shape[-2:] == tuple(size):
        return grid
    return F.interpolate(grid, tuple(size), mode=mode, align_corners=None if mode == "nearest" else True)


def shrink(images: Tensor, cells: int) -> Tensor:
    """Adaptive average pooling, which Apple's GPUs refuse unless `cells` divides the sides."""
    if not any(side % cells for side in images.shape[-2:]):
        return F.adaptive_avg_pool2d(images, cells)
    down, across = (_pooling_matrix(side, cells, images.device).to(images.dtype) for side in images.shape[-2:])
    return down.T @ images @ across


@cache
def _pooling_matrix(side: int, cells: int, device: torch.device) -> Tensor:
    return F.adaptive_avg_pool1d(torch.eye(side, device="cpu"), cells).to(device)
