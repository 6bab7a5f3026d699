"""Tints and changes of contrast; in small images, blurring and sharpening too."""

from functools import cached_property

import torch

from untrojan.detection.everyday_search import EverydaySearch
from untrojan.inversion import draws
from untrojan.inversion.spaces import FilterSpace
from untrojan.triggers import Backdoor, Filter

_STEPS = 10


class Filters(EverydaySearch):
    name, family, description = "filter", "filter", "colour filters"
    budgets = {"standard": 24, "thorough": 80}
    scales = True
    share = 8

    @cached_property
    def space(self) -> FilterSpace:
        return FilterSpace(self.subject.search.pixels[:32], sharpens=self.subject.is_small)

    def draws(self) -> list[Filter]:
        small = self.subject.is_small
        matrices = draws.filters(self.budget * (3 if small else 1), self.subject.shape).matrix
        matrices = matrices if small else torch.cat([matrices[..., :-1], 0 * matrices[..., -1:]], 2)
        filters = self.space.sized(Filter(matrices), 0.12 if small else 0.09)  # RMS change to the pixels
        return [filters[at : at + 1] for at in range(len(filters))]

    def refined(self, leader: Backdoor) -> list[Backdoor]:
        if not self.workspace.conditions.gradients:
            return [leader]
        steps = _STEPS * (1 + self.subject.is_small)
        return [self.climb(self.space, leader.trigger, [leader.target or 0], steps, 0.6, glimpsed=True)]
