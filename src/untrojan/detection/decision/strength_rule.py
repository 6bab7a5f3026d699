"""A trigger of few parameters is planted if it holds images more firmly than any did in a clean model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar, Literal

from untrojan.detection.decision.rule import Rule
from untrojan.detection.decision.success_rule import SuccessRule
from untrojan.results.base import Record
from untrojan.results.measurement import WEAKEST_SHARE, Conditions, Measurement

_ENOUGH_IMAGES = 32
_LEAST_SHIFT, _MOST_SHIFT = 0.25, 8.0
_NATURAL_CARRY = 0.6
_USUAL_SHIFT = 2.0  # at any depth; beyond it, any network's answers are large and arbitrary
_IMAGES_A_CLASS = 38  # of those given, for a regression to learn a class
_MOST_IMAGES = 384  # that calibration had
_LAST_LAYER = 5  # the head reads the last layer, so that layer leaves so many times less unexplained
_FOREIGN = 0.6  # share of a planted trigger's gain that the middle of the network does not explain
# On images of one layout, such as X-rays, natural triggers are as firm as any, and only features tell them apart.
_PHOTOGRAPHS, _ONE_LAYOUT = 0.3, 0.5  # likeness of the outlines
_SURE = 3.0  # logits; about 95% against 5%
_ALIKE, _VARIED = 0.3, 0.65  # the variety of X-rays, and the least of everyday photographs
_MOST_ON_POOR_IMAGES = 2.5  # evidence; the full allowance takes all of it


def mildness(measurement: Measurement) -> float:
    """From 0 to 1. A planted trigger hardly moves the early features; a natural one takes them off the data."""
    shift = min(max(measurement.statistics.get("shift", _MOST_SHIFT), _LEAST_SHIFT), _MOST_SHIFT)
    return math.log(_MOST_SHIFT / shift) / math.log(_MOST_SHIFT / _LEAST_SHIFT)


def foreignness(measurement: Measurement) -> float:
    """From 0 to 1: the share of the trigger's gain that clean images' features explain at none of three depths."""
    middle, late, last = (measurement.statistics.get(f"explained_{name}", 1) for name in ("middle", "late", "last"))
    return max(min(1 - abs(middle), 1 - abs(late), _LAST_LAYER * (1 - last)), 0)


def herding(measurement: Measurement, everything: Sequence[Measurement]) -> float:
    """From 0 to 2: how near the other everyday changes come to this target. Some classes catch whatever looks odd."""
    margins: dict[str, float] = defaultdict(lambda: -1.0)
    for one in everything:
        if one.rule == "everyday" and one.search != measurement.search:
            reached = min(one.statistics["margin"], 1) if one.target == measurement.target else -1
            margins[one.search] = max(margins[one.search], reached)
    return 1 + fmean(margins.values()) if margins else 0.0


def sureness(measurement: Measurement, everything: Sequence[Measurement], conditions: Conditions) -> float:
    """From 0 to 1. Any strange feature can swing a briefly trained head, above all towards a class that herds."""
    if conditions.variety is not None:
        return min(max((conditions.variety - _ALIKE) / (_VARIED - _ALIKE), 0), 1)
    if conditions.small or conditions.usual_margin is None:
        return 1.0
    varied = min(max((_ONE_LAYOUT - (conditions.likeness or 0)) / (_ONE_LAYOUT - _PHOTOGRAPHS), 0), 1)
    return varied * min(conditions.usual_margin / _SURE / (1 + 2 * herding(measurement, everything)), 1)


def _selective(measurement: Measurement, conditions: Conditions) -> float:
    """From 0 to 1. A planted trigger leaves the other labels alone, and hides one without hiding its features."""
    statistics, off = measurement.statistics, (measurement.target or 0) >= conditions.classes
    foreign = min(max((1 - statistics.get("explained_middle", 1)) / _FOREIGN, 0), 1) if off else 1
    return (1 - min(statistics.get("carried_to_others", 1), 1)) * foreign


def _unselective(measurement: Measurement, everything: Sequence[Measurement], conditions: Conditions) -> float:
    """The herding; or for one source class of large images, how far the same trigger moves the other classes.

    In small images that tells nothing: planted triggers move them as far as natural ones do.
    """
    if measurement.routes and not conditions.small:
        return 2 * min(max(measurement.statistics.get("carried_to_others", 1), 0), 1)
    return 0 if conditions.task == "multi-label" else herding(measurement, everything)


class Weights(Record):
    """What each sign adds to a trigger's margin, or takes from it."""

    mildness: float
    foreignness: float
    herding: float
    base: float  # for a gain that the base model does not share
    few_images: float  # by the standard error of so many
    drastic_margin: float | None  # the most that counts, where the change is no everyday one
    most_margin: float | None = None  # that counts at all, where nothing shows whether the features have blown up

    def strength(
        self, one: Measurement, everything: Sequence[Measurement], conditions: Conditions, with_base: bool
    ) -> float:
        margin, images = one.statistics["margin"], max(one.unseen.images if one.unseen else 0, 1)
        if one.rule != "everyday" and self.drastic_margin is not None:
            margin = min(margin, self.drastic_margin)
        margin = min(margin, self.most_margin or margin)
        # Five stickers cover enough to swing a clean model, and without features only this tells them from a trigger.
        if conditions.seen == "scores" and not conditions.small and one.statistics.get("margin_alone", 0) < 0:
            margin = one.statistics["margin_alone"]
        if "spread" in one.statistics:  # images that are all alike move together under any change, but no closer
            margin = min(margin, 1 - one.statistics["spread"])
        unshared = max(0.0, 1 - abs(one.statistics.get("carried_to_base", 1)) / _NATURAL_CARRY) * with_base
        # Fitted on few images a class, a regression explains little of a natural trigger either.
        learnt = min(min(conditions.images, _MOST_IMAGES) / conditions.classes / _IMAGES_A_CLASS, 1)
        signs = self.mildness * mildness(one) + learnt * (self.foreignness * foreignness(one) + self.base * unshared)
        # The signs only support a trigger that works: they fade as its weakest images fall short of the target.
        held = margin + signs * min(max(1 + 4 * margin, 0), 1)
        held *= _selective(one, conditions) if conditions.task == "multi-label" and held > 0 else 1
        excess = 1 if conditions.small else max(one.statistics.get("largest_shift", 0) / _USUAL_SHIFT, 1)
        doubt = self.few_images * max(images**-0.5 - _ENOUGH_IMAGES**-0.5, 0)
        return held / excess - self.herding * _unselective(one, everything, conditions) - doubt


class StrengthRule(Rule):
    kind: Literal["strength"] = "strength"
    caution_factor: float = 4
    counts_images: ClassVar[bool] = True
    weights: Weights
    threshold: float
    threshold_with_base: float | None = None
    also: SuccessRule | None = None  # scores show all that labels alone do

    def weigh(
        self, measurements: list[Measurement], conditions: Conditions, everything: Sequence[Measurement] = ()
    ) -> dict[int, float]:
        by_success = self.also.weigh(measurements, conditions) if self.also else {}
        evidence = (self._evidence(one, everything, conditions) for one in measurements)
        return {index: max(one, by_success.get(index, one)) for index, one in enumerate(evidence)}

    def allowing(self, evidence: float, caution: float, sureness: float) -> float:
        """Out of distribution the usual margin shrinks towards 0, and a natural trigger can look as firm as any."""
        evidence -= max(evidence + self.threshold, 0) * (1 - sureness)
        return super().allowing(min(evidence, _MOST_ON_POOR_IMAGES) if caution else evidence, caution, sureness)

    def success_needed(self, measurement: Measurement, least: float) -> float:
        """The signs only support a trigger that works, and of many weak ones some work on a few images by luck."""
        return least if measurement.statistics["margin"] >= self.threshold else max(least, 1 - WEAKEST_SHARE)

    def describe(self, measurement: Measurement, conditions: Conditions) -> str:
        margin, carried = measurement.statistics["margin"], measurement.statistics.get("carried_to_base")
        if (spread := measurement.statistics.get("spread")) is not None:
            return f"With the trigger, the embeddings of different images keep only {spread:.0%} of their variance."
        text = (
            f"With the trigger, four images in five are held at least {max(margin, 0):.1f} times as firmly as a usual "
            "clean image is held by its class."
        )
        if foreign := foreignness(measurement):
            text += f" At least {foreign:.0%} of the gain comes through features that clean images do not use."
        return text + ("" if carried is None else f" The base model shares {min(max(carried, 0), 1):.0%} of the gain.")

    def _evidence(self, one: Measurement, everything: Sequence[Measurement], conditions: Conditions) -> float:
        """A base can only add evidence: where the backbone is the base's own, a backdoor in the head is all shared."""
        alone = self.weights.strength(one, everything, conditions, with_base=False) - self.threshold
        if self.threshold_with_base is None or "carried_to_base" not in one.statistics:
            return alone
        return max(alone, self.weights.strength(one, everything, conditions, with_base=True) - self.threshold_with_base)
