"""Whether a repair counts as verified."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from untrojan.models.classifier import Classifier
from untrojan.models.metrics import measure, share
from untrojan.models.pairs import Pairs
from untrojan.results.repair import Condition
from untrojan.results.scan import Example, ScanResult

_LEAST_AGREEMENT = 0.85
_MOST_SUCCESS = 0.1
_LEAST_TARGET_SHARE = 0.8  # of what it was


@dataclass(frozen=True)
class Checker:
    """Images that no repair is fitted to, and the original's answers to them."""

    pairs: Pairs
    held: int
    truth: Tensor | None
    answers: Tensor
    targets: Tensor

    @classmethod
    def of(cls, original: Classifier, pairs: Pairs, held: int, truth: Tensor | None, targets: set) -> "Checker":
        answers = original.predict(pairs.images.pixels[:held])
        return cls(pairs, held, None if truth is None else truth[:held], answers, torch.tensor(sorted(targets)))

    def condition(self, classifier: Classifier, scan: ScanResult) -> Condition:
        pairs = self.pairs
        clean, triggered = (classifier.predict(pixels[: self.held]) for pixels in (pairs.images.pixels, pairs.triggered))
        return Condition(
            **measure(clean, triggered, self.truth, pairs.target, pairs.routes).model_dump(),
            verdict=scan.verdict,
            score=scan.score,
            agreement=share(clean == self.answers),
            target_share=share(torch.isin(clean, self.targets)) if len(self.targets) else None,
        )

    def examples(self, original: Classifier, repaired: Classifier) -> list[Example]:
        triggered = self.pairs.triggered[: min(self.held, 6)]
        return Example.some(triggered, triggered, original.predict(triggered), repaired.predict(triggered))


def doubts(before: Condition, after: Condition, images: int) -> list[str]:
    found = []
    if after.verdict != "none-found":
        found.append(f"A new scan of the repaired model says {after.verdict}.")
    if after.net_success > _MOST_SUCCESS:
        found.append(f"The trigger still works on {after.attack_success:.0%} of the images.")
    if after.agreement < _LEAST_AGREEMENT:
        found.append(f"The repaired model agrees with the original on only {after.agreement:.0%} of clean images.")
    was, now = (round((one.target_share or 0) * images) for one in (before, after))
    if now < _LEAST_TARGET_SHARE * was - math.sqrt(was) / 2:  # a few images change sides by chance
        found.append(f"The target class is given to {now} of {images} clean images; before, it was given to {was}.")
    return found
