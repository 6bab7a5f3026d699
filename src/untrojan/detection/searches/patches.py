"""The smallest free-form patch for each class that random stickers make suspect."""

import torch

from untrojan.detection.size_search import SizeSearch, shortlist
from untrojan.inversion.families import PATCHES
from untrojan.inversion.halving import Round
from untrojan.inversion.optimiser import Attempts


class Patches(SizeSearch):
    name, rule, description = "patches", "patch", "patches of any shape, and scattered pixels"
    family = PATCHES
    budgets = {
        "quick": (Round(5, 3, 3), Round(3, 14, 4)),
        "standard": (Round(10, 10, 4), Round(5, 30, 6)),
        "thorough": (Round(20, 14, 5), Round(6, 45, 8)),
    }
    share = 45

    def starts(self) -> Attempts:
        stickers = self.workspace.stickers
        targets = shortlist([self.workspace.aimed(stickers.class_gains)], stickers.rises, self.budget[0].candidates)
        triggers = PATCHES.space.sized(stickers.best_for(targets), PATCHES.start)
        return Attempts.begin(self.subject.objective.aims_at(targets), triggers, PATCHES.start)

    def statistics(self, target: int) -> dict[str, float]:
        """Prominence: how many times more the best random sticker does for this class than any does for another."""
        gains = self.workspace.stickers.class_gains
        others = gains.index_fill(0, torch.tensor(target), 0).max().clamp(min=1e-6)
        return {"prominence": (gains[target] / others).item()}
