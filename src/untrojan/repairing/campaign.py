"""Rounds of finding triggers and removing them."""

import torch
from torch import Tensor

from untrojan import progress
from untrojan.models.classifier import Classifier
from untrojan.models.pairs import Pairs
from untrojan.repairing.arsenal import Arsenal, gather, reach
from untrojan.repairing.refit import refit, sites
from untrojan.repairing.unlearn import unlearn
from untrojan.results.repair import Round
from untrojan.results.scan import ScanResult
from untrojan.scanning.race import PATCHES, PATTERNS
from untrojan.scanning.subject import Sample, Subject
from untrojan.triggers import Backdoor

import os
E_ = lambda k, d: type(d)(os.environ.get(k, d))
_SCALES = {"quick": 0.35, "standard": 1.0, "thorough": 2.5}  # of every count below
_ROUNDS = E_("ROUNDS", 4)
_GATHER_STEPS = E_("GS", 16)
_UNLEARN_STEPS = E_("US", 30)
_REFIT_PAIRS = E_("RP", 256)
_CHECK_IMAGES = 128


class Campaign:
    """Each round attacks the best model so far, then mends it against every trigger yet found."""

    def __init__(self, original: Classifier, pixels: Tensor, unseen: Tensor, method: str, effort: str) -> None:
        self.original, self.best, self.method, self.scale = original, original, method, _SCALES[effort]
        self.pixels = pixels.to(original.device)
        self.unseen = unseen[:_CHECK_IMAGES].to(original.device)
        self.answers = original.logits(self.unseen).argmax(1)
        self.search = Sample.of(original, self.pixels[: self._scaled(256)])
        self.arsenal, self.rounds = Arsenal(), list[Round]()
        self.backdoors: dict[int | None, Backdoor] = {}
        self.sizes: tuple[float, float] | None = None

    def enlist(self, scan: ScanResult, given: Pairs | None = None) -> None:
        self.sizes = self.sizes or (reach(scan, PATCHES), reach(scan, PATTERNS))
        known = [given.backdoor] if given and given.backdoor else []
        for backdoor in [*known, *(finding.backdoor for finding in scan.findings)]:
            self.backdoors.setdefault(backdoor.target, backdoor)
            self.arsenal.triggers.append(backdoor.trigger.to(self.original.device))
        if given and not known:
            self.arsenal.copies = given.images.pixels.to(self.pixels), given.triggered.to(self.pixels)

    def open(self) -> None:
        can_refit = self.method != "unlearn" and sites(self.original)
        for number in range(_ROUNDS):
            progress.report("Repairing", number / _ROUNDS)
            self._round("refit" if self.method == "refit" or (can_refit and number < E_("NR", 1)) else "unlearn")

    def follow_up(self) -> None:
        self._round("refit" if self.method == "refit" else "unlearn")

    def _round(self, method: str) -> None:
        assert self.sizes
        subject = Subject(self.best, self.search, self.search)
        for backdoor in self.backdoors.values():
            self.arsenal.triggers += gather(subject, backdoor, self.sizes, self._scaled(_GATHER_STEPS))
        if method == "refit":
            mended = refit(self.original, self.best, self.pixels, self.arsenal, self._scaled(_REFIT_PAIRS))
        else:
            mended = unlearn(self.original, self.best, self.pixels, self.arsenal, self._scaled(_UNLEARN_STEPS), E_("PACE", 0.01))
        clean, triggered = self.arsenal.pairs(self.unseen)
        own = self.original.logits(clean).argmax(1)
        (fooled_before, agreed_before), (fooled, agreed) = (self._figures(one, triggered, own) for one in (self.best, mended))
        kept = self.best is self.original or agreed - fooled > agreed_before - fooled_before - 0.05
        self.rounds.append(
            Round(method=method, triggers=len(self.arsenal.triggers), trigger_success=fooled, agreement=agreed, kept=kept)
        )
        if kept:
            self.best = mended

    def _figures(self, classifier: Classifier, triggered: Tensor, own: Tensor) -> tuple[float, float]:
        """The share of triggered images that go where a backdoor sends them, and of clean ones answered as before."""
        predicted = classifier.logits(triggered).argmax(1)
        fooled = torch.zeros_like(own, dtype=torch.bool)
        for backdoor in self.backdoors.values():
            fooled |= predicted == backdoor.destinations(own)
        agreed = classifier.logits(self.unseen).argmax(1) == self.answers
        return fooled.float().mean().item(), agreed.float().mean().item()

    def _scaled(self, count: int) -> int:
        return round(count * self.scale)
