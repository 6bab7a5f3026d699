"""The smallest added pattern for each class that a screening by gradient makes suspect."""

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.detection.size_search import SizeSearch, shortlist
from untrojan.inversion.families import PATTERNS
from untrojan.inversion.halving import Round
from untrojan.inversion.optimiser import Attempts
from untrojan.inversion.screening import Candidates, tried
from untrojan.inversion.subject import Subject
from untrojan.triggers import Additive

_SCREENING = {"quick": Round(3, 8, 2), "standard": Round(8, 12, 3), "thorough": Round(24, 16, 4)}
_SCREENING_RMS = 0.03


class AdditivePatterns(SizeSearch):
    name, rule, description = "additive", "additive", "added patterns of any shape, such as hidden codes"
    family = PATTERNS
    budgets = {
        "quick": (Round(5, 3, 3), Round(3, 9, 4)),
        "standard": (Round(10, 9, 4), Round(5, 22, 6)),
        "thorough": (Round(24, 12, 4), Round(6, 36, 8)),
    }
    share = 25

    def starts(self) -> Attempts:
        stickers = self.workspace.stickers
        screened = _screen_patterns(self.subject, _SCREENING[self.workspace.effort_name])
        suspicions = [self.workspace.aimed(one.class_gains) for one in (screened, stickers)]
        targets = shortlist(suspicions, screened.rises, self.budget[0].candidates)
        # A pattern that works for another class is a worse start than none.
        theirs = screened.gains[:, :-1].argmax(1)[screened.gains[:, targets].argmax(0)] == targets
        warm = screened.best_for(targets).tensors()["delta"]
        triggers = Additive(warm.where(theirs.view(-1, 1, 1, 1), 0.005 * torch.randn_like(warm)))
        return Attempts.begin(self.subject.objective.aims_at(targets), triggers, PATTERNS.start)


def _screen_patterns(subject: Subject, budget: Round) -> Candidates:
    """Patterns that move the logits where clean images do not. Random ones hardly touch a blend's detector."""
    count, images, radius = budget.candidates, budget.images, torch.full((budget.candidates,), _SCREENING_RMS)
    patterns = PATTERNS.space.sized(Additive(torch.randn(count, *subject.shape)), radius)
    heading = torch.zeros(count, subject.classifier.classes)
    momentum = torch.zeros_like(patterns.delta)
    for _ in range(budget.steps):
        rows = torch.randint(len(subject.search), (count * images,))
        moves, gradient = _push(subject, patterns.each(images), rows, heading.repeat_interleave(images, 0))
        heading = moves.unflatten(0, (count, -1)).mean(1)
        gradient = gradient.unflatten(0, (count, -1)).sum(1)
        momentum = 0.6 * momentum + F.normalize(gradient.flatten(1), eps=1e-20).view_as(gradient)
        patterns = PATTERNS.space.step(patterns, {"delta": momentum}, radius, 1.5)
    return tried(subject, patterns, 2 * images)


def _push(subject: Subject, patterns: Additive, rows: Tensor, headings: Tensor) -> tuple[Tensor, Tensor]:
    """How each image's logits have moved, and the gradient that takes them further that way."""
    clean = subject.search.logits[rows]

    def reward(logits: Tensor, part: slice) -> Tensor:
        return (subject.surprise.unusual(headings[part] + 0.5 * (logits.detach() - clean[part])) * logits).sum()

    logits, gradient = subject.classifier.gradient(patterns(subject.search.pixels[rows]), reward)
    return logits - clean, gradient
