"""Rounds of finding triggers and removing them."""

import logging
from functools import cached_property, partial

import torch
from torch import Tensor

from untrojan.core import progress
from untrojan.inversion.families import PATCHES, PATTERNS
from untrojan.inversion.subject import Sample, Subject
from untrojan.measuring.pairs import Pairs
from untrojan.models.classifier import Classifier
from untrojan.repairing.refit import refit, sites
from untrojan.repairing.trigger_pool import TriggerPool, gather, reach
from untrojan.repairing.unlearn import Whiteners, unlearn, whiteners
from untrojan.results.repair import Round
from untrojan.results.scan import ScanResult
from untrojan.triggers import Backdoor, Trigger

_SCALES = {"quick": 0.4, "standard": 1.0, "thorough": 2.5}  # of the counts of steps and images
_ROUNDS = 4
_GATHER_STEPS, _UNLEARN_STEPS = 16, 30
_SEARCH_IMAGES, _REFIT_PAIRS, _WHITENING_IMAGES, _CHECK_IMAGES = 256, 256, 512, 128
_STEP_SIZE = 0.04
_LATE_STRENGTH = 0.7  # later rounds find ever more natural triggers, and unlearning those costs accuracy
_DONE = 0.03  # success of the gathered triggers, below which a repair turns to sparing clean answers
_EASING = 0.2
_CHANCE = 0.06  # by which a round may look worse than the one before, and still be kept
_log = logging.getLogger(__name__)


class RepairLoop:
    """Each round attacks the best model so far, then repairs it against every trigger yet found."""

    def __init__(
        self, original: Classifier, first: ScanResult, pixels: Tensor, unseen: Tensor, method: str, effort: str
    ) -> None:
        self.original, self.best, self.method, self.scale = original, original, method, _SCALES[effort]
        self.pixels = pixels.to(original.device)
        self.unseen = Sample.of(original, unseen[: self._scaled(_CHECK_IMAGES)])
        self.search = Sample.of(original, self.pixels[: self._scaled(_SEARCH_IMAGES)])
        self.pool, self.rounds, self.step_size = TriggerPool(), list[Round](), _STEP_SIZE
        self.backdoors: dict[int | None, Backdoor] = {}
        self.confirmed: list[Trigger] = []
        self.sizes = reach(first, PATCHES), reach(first, PATTERNS)
        self.agreement = 1.0  # of the best model

    def add_findings(self, scan: ScanResult, given: Pairs | None = None) -> None:
        known = [given.backdoor] if given and given.backdoor else []
        for backdoor in [*known, *(view for one in scan.findings for view in (one.backdoor, *one.other_views) if view)]:
            self.backdoors.setdefault(backdoor.target, backdoor)
            self.confirmed.append(backdoor.trigger.to(self.original.device))
        if given and not known:
            self.backdoors.setdefault(given.target, Backdoor(PATTERNS.blank(self.pixels[:1]), given.target))
            self.pool.copies = given.images.pixels.to(self.pixels), given.triggered.to(self.pixels)

    def run(self) -> None:
        """With `auto`, the closed form competes in the first round; later rounds fine-tune."""
        both = self.method == "auto" and sites(self.original)
        self.run_round(["refit", "unlearn"] if both else None)
        for number in range(1, _ROUNDS):
            progress.report("Repairing", number / _ROUNDS)
            self.run_round(last=number == _ROUNDS - 1)
        self._ease_back()
        self.step_size = _STEP_SIZE  # whatever a fresh scan still finds needs full steps

    def _ease_back(self) -> None:
        """The last of the way from the original's weights often costs accuracy and removes nothing."""

        def ease(draft: Classifier) -> None:
            for weight, was in zip(draft.model.parameters(), self.original.model.parameters(), strict=True):
                if weight.is_floating_point():
                    weight.lerp_(was, _EASING)

        eased = self.best.edited(ease)
        trial = self._trial()
        if self._success(eased, *trial) <= min(self._success(self.best, *trial) + _CHANCE / 4, _DONE):
            self.best, self.agreement = eased, self._agreement(eased)

    def _trial(self) -> tuple[Tensor, Tensor]:
        """Unseen images with triggers on them, and their classes."""
        clean, triggered = self.pool.pairs(self.unseen.pixels)
        return triggered, self.original.logits(clean).argmax(1) if self.pool.copies else self.unseen.classes

    def run_round(self, methods: list[str] | None = None, last: bool = False) -> None:
        subject = Subject(self.best, self.search, self.search)
        strength = torch.tensor(1.0 if self.best is self.original else _LATE_STRENGTH)
        self.pool.triggers += self.confirmed  # again each round, so that they keep their share
        for backdoor in self.backdoors.values():
            found = gather(subject, backdoor, self.sizes, self._scaled(_GATHER_STEPS))
            self.pool.triggers += [trigger.scaled(strength) for trigger in found]
        triggered, own = self._trial()
        methods = methods or [self.method.replace("auto", "unlearn")]
        tried = {method: self.best.edited(partial(self._repair, method)) for method in methods}
        rounds = [self._measured(method, repaired, triggered, own) for method, repaired in tried.items()]
        winner = max(rounds, key=lambda one: _merit(one.agreement, one.trigger_success))
        to_beat = _merit(self.agreement, self._success(self.best, triggered, own)) - _CHANCE
        untouched = last and self.best is self.original  # the original must never pass for a repair
        kept = untouched or _merit(winner.agreement, winner.trigger_success) > to_beat
        self.rounds += [one.model_copy(update={"kept": kept and one is winner}) for one in rounds]
        # The first round's triggers are the easy ones, so removing them proves little.
        if not kept or (self.best is not self.original and winner.trigger_success <= _DONE):
            self.step_size /= 2
        _log.info("Repair round: %s, kept: %s", winner, kept)
        if kept:
            self.best, self.agreement = tried[winner.method], winner.agreement

    def _repair(self, method: str, draft: Classifier) -> None:
        common = self.original, draft, self.pixels, self.pool
        if method == "refit":
            return refit(*common, self._scaled(_REFIT_PAIRS))
        targets = torch.tensor([target for target in self.backdoors if target is not None])
        guarded = self.search.pixels[torch.isin(self.search.classes, targets)]
        return unlearn(*common, guarded, self._whiteners, self._scaled(_UNLEARN_STEPS), self.step_size)

    @cached_property
    def _whiteners(self) -> Whiteners:
        return whiteners(self.original, self.pixels, self._scaled(_WHITENING_IMAGES))

    def _success(self, classifier: Classifier, triggered: Tensor, own: Tensor) -> float:
        predicted = classifier.logits(triggered).argmax(1)
        fooled = torch.stack([predicted == one.destinations(own) for one in self.backdoors.values()]).any(0)
        return fooled.float().mean().item()

    def _agreement(self, classifier: Classifier) -> float:
        return (classifier.logits(self.unseen.pixels).argmax(1) == self.unseen.classes).float().mean().item()

    def _measured(self, method: str, classifier: Classifier, triggered: Tensor, own: Tensor) -> Round:
        return Round(
            method=method,
            triggers=len(set(self.pool.triggers)),
            trigger_success=self._success(classifier, triggered, own),
            agreement=self._agreement(classifier),
            kept=False,
        )

    def _scaled(self, count: int) -> int:
        return round(count * self.scale)


def _merit(agreement: float, trigger_success: float) -> float:
    return 2 * agreement - trigger_success
