"""Many triggers for each finding. Removing only the smallest would leave the planted one alive."""

import math
import random
from dataclasses import dataclass, field

import torch
from torch import Tensor

from untrojan.inversion.halving import Change
from untrojan.inversion.stickers import Sticker
from untrojan.repairing.neighbourhood import zoomed
from untrojan.triggers import Additive, Patch, RoamingPatch, Trigger

_PATCHES_MOVED, _PATTERNS_MOVED = 0.3, 0.6
_ZOOM, _LOG_STRENGTHS = 1.5, (-0.3, 0.5)


@dataclass
class TriggerPool:
    """Triggers to train against, and the user's own triggered copies of the images, if any."""

    weights: dict[Change, float] = field(default_factory=dict)
    copies: tuple[Tensor, Tensor] | None = None

    def add(self, changes: dict[Change, float], share: float) -> None:
        """Together they weigh `share`."""
        total = sum(changes.values())
        for change, weight in changes.items():
            self.weights[change] = self.weights.get(change, 0) + share * weight / total

    def applied(self, pixels: Tensor) -> Tensor:
        """Each image with some trigger, at some strength, often moved."""
        chance = random.Random(int(torch.randint(2**31, (), device="cpu")))
        drawn = chance.choices(list(self.weights), list(self.weights.values()), k=len(pixels))
        return torch.cat([_varied(one, chance)(image) for one, image in zip(drawn, pixels.split(1), strict=True)])

    def pairs(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Clean and triggered images. Half are the user's copies, if there are any."""
        clean, triggered = pixels.clone(), self.applied(pixels)
        if self.copies:
            drawn = torch.randint(len(self.copies[0]), (len(pixels) // 2,), device="cpu")
            clean[: len(drawn)], triggered[: len(drawn)] = (one[drawn].to(pixels) for one in self.copies)
        return clean, triggered


def _varied(change: Change, chance: random.Random) -> Change:
    moved = chance.random() < (_PATTERNS_MOVED if isinstance(change, Additive) else _PATCHES_MOVED)
    place = chance.random(), chance.random()
    if isinstance(change, Sticker):
        return change.at(place) if moved else change
    assert isinstance(change, Trigger)
    if moved and isinstance(change, Additive | Patch) and not isinstance(change, RoamingPatch):
        change = zoomed(change, chance.choice([1, _ZOOM ** chance.uniform(-1, 1)]), place)
    return change.scaled(torch.full((1,), math.exp(chance.uniform(*_LOG_STRENGTHS))))


def augmented(pixels: Tensor) -> Tensor:
    """Shifted, mirrored and relit, so that a few hundred images pin down the model's behaviour on many."""
    count, _, height, width = pixels.shape
    # Whole pixels only: resampling would blur, and a warp backdoor fires on blur.
    rows, columns = (
        (torch.arange(side) + torch.randint(-(side // 10), side // 10 + 1, (count, 1))).clamp(0, side - 1)
        for side in (height, width)
    )
    columns = columns.where(torch.rand(count, 1) < 0.7, columns.flip(1))
    moved = pixels[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
    return (moved * (0.8 + 0.4 * torch.rand(count, 1, 1, 1))).clamp(0, 1)
