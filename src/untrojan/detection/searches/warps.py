"""Pixels moved along a smooth field."""

import torch

from untrojan.detection.everyday_search import EverydaySearch
from untrojan.inversion import draws
from untrojan.inversion.spaces import WarpSpace
from untrojan.triggers import Backdoor, Warp

_PIXELS = 0.4  # of displacement in a small image
_GRIDS, _OF_A_CELL = (8, 16, 32), 0.3  # in a large one
_STEPS = 24


class Warps(EverydaySearch):
    name, family, description = "warp", "warp", "warps"
    budgets = {"standard": 9, "thorough": 30}
    scales = moves_pixels = True

    def draws(self) -> list[Warp]:
        if self.subject.is_small:  # such a network learns one field, which takes many draws to resemble
            fields = WarpSpace(self.subject.shape[1]).sized(draws.warps(8 * self.budget, self.subject.shape), _PIXELS)
            return [fields[at : at + 1] for at in range(len(fields))]
        grids = (_GRIDS[at % len(_GRIDS)] for at in range(self.budget))
        return [Warp((torch.rand(1, 2, cells, cells) * 2 - 1) * 2 * _OF_A_CELL / cells) for cells in grids]

    def refined(self, leader: Backdoor) -> list[Backdoor]:
        if not (self.subject.is_small and self.workspace.conditions.gradients):
            return [leader]
        targets = list(dict.fromkeys([leader.target or 0, *self.workspace.suspects(2)]))
        return [self.climb(WarpSpace(self.subject.shape[1]), leader.trigger, targets, _STEPS, 0.6)]
