"""The base of searches among everyday changes, which have too few parameters to hide a natural trigger in."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch

from untrojan.detection.search import Search
from untrojan.results.measurement import Measurement
from untrojan.triggers import Backdoor, Trigger

PROMISING = 0.45  # progress that earns a second class a candidate of its own
_NEARLY, _STRONGER = (-0.5, 0.4), 1.6  # margins at which a change is tried again, and how much more strongly


class EverydaySearch(Search[int]):
    """Screens draws of one family, forward only. The budget is the number of draws."""

    family: ClassVar[str]
    rule: ClassVar[str] = "everyday"
    scales: ClassVar[bool] = False  # its planted triggers come in any strength
    moves_pixels: ClassVar[bool] = False  # so a glimpse cannot screen it

    @abstractmethod
    def draws(self) -> Sequence[Trigger]: ...

    def refined(self, leader: Backdoor) -> list[Backdoor]:
        """What to measure for the leading draw. A family may take a few steps on its own parameters."""
        return [leader]

    def run(self) -> list[Measurement]:
        draws = self.draws()
        kept, found = self.workspace.leaders(draws, glimpsed=not self.moves_pixels)
        if not kept:
            return []
        best, targets = (part.tolist() for part in found.max(1))
        backdoors = self.refined(Backdoor(draws[kept[0]], targets[0]))
        if targets[-1] != targets[0] and best[-1] > PROMISING:
            backdoors.append(Backdoor(draws[kept[-1]], targets[-1]))
        measured = [self.with_strength(one, self.rule, self.family) for one in backdoors]
        return measured + self.stronger(measured)

    def stronger(self, measurements: list[Measurement]) -> list[Measurement]:
        """A crude imitation has to be stronger than the trigger. In a small image that would hide the object."""
        if not self.scales or self.subject.is_small:
            return []
        nearly = [one.backdoor for one in measurements if _NEARLY[0] < one.statistics["margin"] < _NEARLY[1]]
        backdoors = [Backdoor(one.trigger.scaled(torch.full((1,), _STRONGER)), one.target) for one in nearly if one]
        return [self.with_strength(one, self.rule, self.family) for one in backdoors]
