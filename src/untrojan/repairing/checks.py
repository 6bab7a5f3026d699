"""Whether a repair counts as verified; and if not, why, and what to try."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.core.options import option
from untrojan.images.imageset import ImageSet
from untrojan.inversion.objectives import objective_of
from untrojan.measuring.metrics import measure, share, truth_of
from untrojan.measuring.pairs import Pairs
from untrojan.models.classifier import Classifier
from untrojan.repairing.attack import OWN
from untrojan.repairing.neighbourhood import PLAIN_BOXES
from untrojan.results.measurement import Example
from untrojan.results.repair import Challenge, Condition
from untrojan.results.scan import ScanResult

_MOST_CHANGED = 0.07  # of clean answers, beyond those that a shift by a pixel changes too
_MOST_UNSTEADY = 0.15
_MOST_SUCCESS = 0.1
_LEAST_TARGET_SHARE = 0.8  # of what it was
_BY_CHANCE = 1.5  # images that change sides anyway
# Success of the best of many draws: near the old trigger, of other kinds, and after a search. Clean models have
# natural triggers too, so the last two are wider.
_MOST_NEAR, _MOST_EVERYDAY, _MOST_REFINED = 0.15, 0.45, 0.6
# An imitation that works on no image may still move them all, and the planted trigger then moves them far enough.
_MOST_PULL, _MOST_REFINED_PULL, _MORE_IF_SMALL = 0.22, 0.32, 1.5
_ENOUGH_IMAGES = 300


@dataclass(frozen=True)
class Checker:
    """Images that the repair was not fitted to, and the original's answers to them."""

    original: Classifier
    images: ImageSet
    pairs: Pairs  # of the first so many
    truth: Tensor | None
    outputs: Tensor  # of the bare model
    answers: Tensor
    targets: Tensor

    @classmethod
    def of(cls, original: Classifier, images: ImageSet, pairs: Pairs, targets: list[int]) -> Checker:
        outputs, pairs = original.bare(images.pixels), pairs.take(range(min(len(pairs.images), len(images))))
        answers = original.headed(outputs).argmax(1).cpu()
        truth = truth_of(original, images, answers).classes
        return cls(original, images, pairs, truth, outputs, answers, torch.tensor(targets))

    def condition(self, classifier: Classifier, scan: ScanResult) -> Condition:
        pairs, paired = self.pairs, slice(len(self.pairs.images))
        outputs = self.outputs if classifier is self.original else classifier.bare(self.images.pixels)
        clean = classifier.headed(outputs).argmax(1).cpu()
        truth, triggered = None if self.truth is None else self.truth[paired], classifier.predict(pairs.triggered)
        return Condition(
            **measure(clean[paired], triggered, truth, pairs.target, pairs.routes).model_dump()
            | measure(clean, None, self.truth, pairs.target, pairs.routes).model_dump(exclude_none=True),
            verdict=scan.verdict,
            score=scan.score,
            agreement=self._agreement(outputs),
            target_share=share(torch.isin(clean, self.targets))
            if len(self.targets) and self.original.origin.task != "embedding"
            else None,
        )

    def unsteady(self) -> float:
        """The share of the original's answers that change when the picture moves slightly."""
        pixels = self.images.pixels
        step = max(1, pixels.shape[-1] // 32)
        return 1 - self._agreement(self.original.bare(F.pad(pixels, [step, -step] * 2, mode="replicate")))

    def _agreement(self, outputs: Tensor) -> float:
        return min(objective_of(self.original.bare, self.outputs).likeness(outputs, self.outputs).mean().item(), 1)

    def examples(self, repaired: Classifier) -> list[Example]:
        """Images of the target itself come last: they show nothing."""
        of_the_target = torch.isin(self.answers[: len(self.pairs.triggered)], self.targets)
        triggered = self.pairs.triggered[of_the_target.argsort(stable=True)[:6]]
        return Example.some(triggered, triggered, self.original.predict(triggered), repaired.predict(triggered))


def excess(challenge: Challenge, small: bool) -> float:
    """Above 1, the challenge has broken the repair."""
    near, own = challenge.kind in (OWN, PLAIN_BOXES), challenge.kind == OWN
    most = _MOST_REFINED if challenge.refined else _MOST_NEAR if near else _MOST_EVERYDAY
    most_pull = (_MOST_REFINED_PULL if challenge.refined else _MOST_PULL) * (_MORE_IF_SMALL if small else 1)
    return max(challenge.success / most, own * challenge.pull / most_pull)


def may_be_harmed(after: Condition) -> bool:
    return 1 - after.agreement > _MOST_CHANGED


def signs_of_a_backdoor(after: Condition, challenges: list[Challenge], small: bool) -> list[str]:
    found = [] if after.verdict == "none-found" else [f"A new scan of the repaired model says {after.verdict}."]
    if after.net_success > _MOST_SUCCESS:
        found.append(f"The trigger still works on {after.attack_success:.0%} of the images.")
    if (after.unpaired_success or 0) - (after.unpaired_baseline or 0) > _MOST_SUCCESS:
        found.append(f"{after.unpaired_success:.0%} of the triggered images still go to the target.")
    if not challenges:
        found.append("None of the images that were kept aside is of a class that the trigger changes.")
    elif excess(worst := max(challenges, key=lambda one: excess(one, small)), small) > 1:
        found.append(
            f"The target is still too easy to force: {'a search from ' * worst.refined}{worst.kind} reached it on "
            f"{worst.success:.0%} of {worst.images} images, and took them {worst.pull:.0%} of the way on average."
        )
    return found


def signs_of_harm(before: Condition, after: Condition, images: int, unsteady: float) -> list[str]:
    found = []
    if 1 - after.agreement > _MOST_CHANGED + min(unsteady, _MOST_UNSTEADY):
        found.append(f"The repaired model agrees with the original on only {after.agreement:.0%} of clean images.")
    was, now = (round((one.target_share or 0) * images) for one in (before, after))
    if now < _LEAST_TARGET_SHARE * was - _BY_CHANCE:
        found.append(f"The target class is given to {now} of {images} clean images; before, it was given to {was}.")
    return found


def advice(*, survives: bool, images: int, method: str, effort: str, has_base: bool, has_trigger: bool) -> list[str]:
    """For a repair that is not verified, because the backdoor `survives` or else because clean answers suffered."""
    steps = {
        f"Use {option('method', 'auto')}.": method in ("refit", "orthogonalize"),
        f"Give {_ENOUGH_IMAGES} or more clean images, of all the model's classes.": images < _ENOUGH_IMAGES,
        f"Give the model that this one was fine-tuned from as {option('base')}.": not has_base,
        f"Give images that carry the trigger as {option('triggered')}.": survives and not has_trigger,
        f"Use {option('effort', 'thorough')}.": survives and effort != "thorough",
    }
    return [step for step, helps in steps.items() if helps] or ["Train the model again, on data that you trust."]
