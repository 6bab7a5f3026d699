"""The earlier finalists again, with smooth patterns.

A blended picture needs no fine detail, and natural triggers do.
"""

from itertools import chain

import torch

from untrojan.detection.decision.follow_ups import When
from untrojan.detection.size_search import SizeSearch
from untrojan.inversion.families import SMOOTH_PATTERNS
from untrojan.inversion.halving import Round
from untrojan.inversion.optimiser import Attempts


class SmoothPatterns(SizeSearch):
    name, rule, description = "smooth", "smooth", "blended photographs and other smooth patterns"
    family = SMOOTH_PATTERNS
    budgets = dict.fromkeys(("standard", "thorough"), (Round(7, 6, 4), Round(4, 20, 6)))
    when = When.NEAR_MISS

    def starts(self) -> Attempts:
        finalists = [sorted(one.sizes, key=lambda pair: pair[1]) for one in self.workspace.leading if one.sizes]
        in_turn = dict.fromkeys(target for target, _ in chain(*zip(*finalists, strict=False)))
        targets = torch.tensor(list(in_turn)[: self.budget[0].candidates])
        triggers = SMOOTH_PATTERNS.blank(self.subject.search.pixels[: len(targets)])
        return Attempts.begin(self.subject.objective.aims_at(targets), triggers, SMOOTH_PATTERNS.start)
