"""How triggers of each family are measured, and moved within a given size."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from untrojan.inversion.draws import rms
from untrojan.triggers import Patch, Trigger
from untrojan.triggers.base import shrink, stretch


def _per_trigger(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


class Space(ABC):
    @abstractmethod
    def size(self, triggers: Any) -> Tensor: ...

    @abstractmethod
    def step(self, triggers: Any, gradients: dict[str, Tensor], radius: Tensor, step_size: float) -> Any:
        """Move along the gradient and stay within `radius`. A `step_size` of 1 is a large step."""

    def sized[T: Trigger](self, triggers: T, radius: Tensor | float) -> T:
        return triggers.scaled(radius / self.size(triggers))


class Ball(Space):
    """Families with one tensor, whose size is proportional to it."""

    def step[T: Trigger](self, triggers: T, gradients: dict[str, Tensor], radius: Tensor, step_size: float) -> T:
        ((name, value),) = triggers.tensors().items()
        direction = replace(triggers, **{name: gradients[name]})
        moved = value + getattr(self.sized(direction, 0.6 * step_size * radius), name)
        return self.sized(replace(triggers, **{name: moved}), radius)


class AdditiveSpace(Ball):
    """Size is the RMS of the pattern, on the 0-1 scale."""

    def size(self, triggers: Any) -> Tensor:
        return rms(triggers.delta)


class SmoothSpace(AdditiveSpace):
    """Patterns with no detail finer than an eighth of the image."""

    def step[T: Trigger](self, triggers: T, gradients: dict[str, Tensor], radius: Tensor, step_size: float) -> T:
        gradient = gradients["delta"]
        smooth = stretch(shrink(gradient, 8), gradient.shape[-2:], "bilinear")
        return super().step(triggers, {"delta": smooth}, radius, step_size)


class WarpSpace(Ball):
    """Size is the RMS displacement in pixels."""

    def __init__(self, height: int) -> None:
        self.height = height

    def size(self, triggers: Any) -> Tensor:
        return rms(triggers.field) * self.height / 2


class FilterSpace(Ball):
    """Size is the RMS change to typical pixels, before clipping."""

    def __init__(self, pixels: Tensor, sharpens: bool = True) -> None:
        channels = pixels.shape[1]
        detail = pixels - torch.nn.functional.avg_pool2d(pixels, 3, 1, 1, count_include_pad=False)
        inputs = torch.cat([pixels - 0.5, torch.ones_like(pixels[:, :1]), detail.mean(1, keepdim=True)], 1)
        inputs = inputs.transpose(0, 1).reshape(channels + 2, -1)
        self.moments = inputs @ inputs.T / inputs.shape[1]
        self.free = (torch.arange(channels + 2) <= channels + sharpens).float()

    def step[T: Trigger](self, triggers: T, gradients: dict[str, Tensor], radius: Tensor, step_size: float) -> T:
        return super().step(triggers, {"matrix": gradients["matrix"] * self.free}, radius, step_size)

    def size(self, triggers: Any) -> Tensor:
        return (triggers.matrix @ self.moments * triggers.matrix).sum(2).mean(1).sqrt().clamp_min(1e-12)


class Repainting(Space):
    """Patches whose colours alone change. Size is the share covered, a half-transparent pixel counting half."""

    def size(self, triggers: Any) -> Tensor:
        return triggers.mask.mean((1, 2, 3))

    def step(self, triggers: Patch, gradients: dict[str, Tensor], radius: Tensor, step_size: float) -> Patch:
        return _repainted(triggers, gradients["pattern"].sign(), 0.35 * step_size)


class CellSpace(Repainting):
    """Patches whose pixels change together in a few cells. `cells` numbers them from 1, and is 0 elsewhere."""

    def __init__(self, cells: Tensor, count: int) -> None:
        self.cells, self.count = cells.flatten(), count

    def step(self, triggers: Patch, gradients: dict[str, Tensor], radius: Tensor, step_size: float) -> Patch:
        gradient = (gradients["pattern"] * triggers.mask).flatten(2)
        totals = gradient.new_zeros(*gradient.shape[:2], self.count + 1).index_add_(2, self.cells, gradient)
        return _repainted(
            triggers, (totals / _per_trigger(rms(totals), totals)).index_select(2, self.cells), 0.3 * step_size
        )


def _repainted(triggers: Patch, move: Tensor, length: float) -> Patch:
    return Patch((triggers.pattern + length * move.reshape(triggers.pattern.shape)).clamp(0, 1), triggers.mask)


class PatchSpace(Repainting):
    """Patches whose mask changes too."""

    def step(self, triggers: Patch, gradients: dict[str, Tensor], radius: Tensor, step_size: float) -> Patch:
        pattern, opacity = super().step(triggers, gradients, radius, step_size).pattern, gradients["mask"]
        # Scaled by the gradient at the edge of the budget, so that about a budget's worth of pixels competes.
        ranked = opacity.flatten(1).abs().sort(1, descending=True).values
        edge = ranked.gather(1, (radius * ranked.shape[1]).long().clamp(1, ranked.shape[1] - 1)[:, None])
        move = (opacity / _per_trigger(edge + 1e-20, opacity)).clamp(-2, 2)
        return Patch(pattern, _within_area(triggers.mask + 0.4 * step_size * move, radius))


def _within_area(mask: Tensor, area: Tensor) -> Tensor:
    """The nearest mask in [0, 1] that covers at most `area`: lower everything by a level found by bisection."""
    level = torch.zeros_like(mask[:, :, :1, :1])
    area = _per_trigger(area, mask)
    for halving in range(10):
        trial = level + 2.0**-halving
        level = trial.where((mask - trial).clamp_(0, 1).mean((2, 3), keepdim=True) > area, level)
    return (mask - level).clamp_(0, 1)
