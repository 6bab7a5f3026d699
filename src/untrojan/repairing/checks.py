"""Whether a repair counts as verified."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.measuring.metrics import measure, share, truth_of
from untrojan.measuring.pairs import Pairs
from untrojan.models.classifier import Classifier
from untrojan.results.measurement import Example
from untrojan.results.repair import Condition
from untrojan.results.scan import ScanResult

_MOST_CHANGED = 0.07  # of clean answers, beyond those that a shift by a pixel changes too
_MOST_UNSTEADY = 0.15
_MOST_SUCCESS = 0.1
_LEAST_TARGET_SHARE = 0.8  # of what it was
_BY_CHANCE = 1.5  # images that change sides anyway


@dataclass(frozen=True)
class Checker:
    """Images that no repair is fitted to, and the original's answers to them."""

    pairs: Pairs
    held: int
    truth: Tensor | None
    answers: Tensor
    targets: Tensor
    unsteady: float  # share of those answers that change when the picture moves slightly

    @classmethod
    def of(cls, original: Classifier, pairs: Pairs, held: int, targets: set) -> Checker:
        pixels = pairs.images.pixels[:held]
        step = max(1, pixels.shape[-1] // 32)
        answers, moved = original.predict(pixels), original.predict(F.pad(pixels, [step, -step] * 2, mode="replicate"))
        known = truth_of(original, pairs.images, answers).classes
        return cls(pairs, held, known, answers, torch.tensor(sorted(targets)), share(answers != moved) or 0.0)

    def condition(self, classifier: Classifier, scan: ScanResult) -> Condition:
        pairs = self.pairs
        clean, triggered = (
            classifier.predict(pixels[: self.held]) for pixels in (pairs.images.pixels, pairs.triggered)
        )
        return Condition(
            **measure(clean, triggered, self.truth, pairs.target, pairs.routes).model_dump(),
            verdict=scan.verdict,
            score=scan.score,
            agreement=share(clean == self.answers) or 0.0,
            target_share=share(torch.isin(clean, self.targets)) if len(self.targets) else None,
        )

    def examples(self, original: Classifier, repaired: Classifier) -> list[Example]:
        triggered = self.pairs.triggered[: min(self.held, 6)]
        return Example.some(triggered, triggered, original.predict(triggered), repaired.predict(triggered))


def doubts(before: Condition, after: Condition, images: int, unsteady: float) -> list[str]:
    found = []
    if after.verdict != "none-found":
        found.append(f"A new scan of the repaired model says {after.verdict}.")
    if after.net_success > _MOST_SUCCESS:
        found.append(f"The trigger still works on {after.attack_success:.0%} of the images.")
    if 1 - after.agreement > _MOST_CHANGED + min(unsteady, _MOST_UNSTEADY):
        found.append(f"The repaired model agrees with the original on only {after.agreement:.0%} of clean images.")
    was, now = (round((one.target_share or 0) * images) for one in (before, after))
    if now < _LEAST_TARGET_SHARE * was - _BY_CHANCE:
        found.append(f"The target class is given to {now} of {images} clean images; before, it was given to {was}.")
    return found
