"""The smallest patch for (source, target) pairs where some sticker does far more on that source than on others."""

import torch
from torch import Tensor

from untrojan.detection.size_search import SizeSearch
from untrojan.inversion.families import PATCHES
from untrojan.inversion.halving import Round
from untrojan.inversion.optimiser import Attempts
from untrojan.inversion.subject import AWAY
from untrojan.triggers import Backdoor, Trigger
from untrojan.triggers.backdoor import UNAFFECTED

_LEAST_SEARCH_IMAGES, _LEAST_HELD_OUT = 12, 6  # of a source class
_LEAST_SOURCES = 4
_SCREENING_PASSES = 6000


class OneSource(SizeSearch):
    name, rule, description = "one-source", "one-source", "one-source patches"
    family = PATCHES
    budgets = {"thorough": (Round(20, 14, 5), Round(6, 45, 8))}
    reported = 1
    share = 30

    def starts(self) -> Attempts | None:
        subject, stickers, classes = self.subject, self.workspace.stickers, self.subject.classifier.classes
        searched, held = (part.classes.bincount(minlength=classes) for part in (subject.search, subject.held_out))
        sources = ((searched >= _LEAST_SEARCH_IMAGES) & (held >= _LEAST_HELD_OUT)).nonzero()[:, 0]
        if len(sources) < _LEAST_SOURCES:
            return None
        only = torch.full((len(sources), classes), UNAFFECTED).scatter(1, sources[:, None], AWAY)
        count = min(len(stickers.gains), _SCREENING_PASSES // len(sources) // 3)
        tried = stickers.triggers[stickers.gains.amax(1).topk(count).indices]
        gains = torch.stack([self._gains(tried, rows) for rows in subject.draw(only, 3)])  # [source, sticker, class]
        own = sources.view(-1, 1, 1).expand(-1, count, 1)
        merit, best = (gains - gains.median(0).values).scatter(2, own, -torch.inf).max(1)
        pairs = merit.flatten().topk(min(self.budget[0].candidates, merit.numel() // 2)).indices
        rows, targets = pairs // classes, pairs % classes
        aims = only[rows].where(only[rows] == UNAFFECTED, targets[:, None])
        return Attempts.begin(aims, tried[best[rows, targets]], PATCHES.start)

    def backdoor(self, attempt: Attempts) -> Backdoor:
        target, source = map(int, attempt.aims[0].max(0))
        return Backdoor(attempt.triggers, target, {source: target})

    def _gains(self, triggers: Trigger, rows: Tensor) -> Tensor:
        search = self.subject.search
        change = self.subject.try_on(triggers, rows.expand(len(triggers), -1)) - search.logits[rows]
        return (change - change.gather(2, search.classes[rows].expand(len(triggers), -1)[..., None])).mean(1)
