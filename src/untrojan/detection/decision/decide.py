"""The decision. Every rule gives evidence on one scale, whose threshold is 0, and the strongest decides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from untrojan.detection.decision.calibration import Calibration
from untrojan.detection.decision.follow_ups import FollowUp, When
from untrojan.results.measurement import Conditions, Measurement
from untrojan.results.scan import Verdict


@dataclass(frozen=True, eq=False)
class Weighed:
    """A measurement with its evidence, before and after the allowance for poor images."""

    measurement: Measurement
    raw_evidence: float
    evidence: float

    @property
    def score(self) -> float:
        return round(0.5 + 0.5 * math.tanh(1.5 * self.evidence), 4)


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    score: float
    reason: str | None  # why it is inconclusive
    weighed: list[Weighed]
    findings: list[Weighed]  # one for each target, strongest first
    unconfirmed: Measurement | None  # must be confirmed before the verdict is final
    worth_running: set[When]


def decide(measurements: Sequence[Measurement], conditions: Conditions, calibration: Calibration) -> Decision:
    """The verdict that these measurements support. One whose rule the calibration lacks can flag nothing."""
    caution, weighed = calibration.caution.asked(conditions), []
    for (_, name), group in groupby(measurements, lambda one: (one.search, one.rule)):
        if rule := calibration.rules.get(name):
            own = list(group)
            for index, evidence in rule.weigh(own, conditions).items():
                weighed.append(Weighed(own[index], evidence, evidence - caution * rule.caution_factor))
    findings, unconfirmed = _findings(weighed, calibration)
    reason = None if findings else _doubt(weighed, conditions, calibration)
    return Decision(
        verdict="backdoored" if findings else "inconclusive" if reason else "none-found",
        score=findings[0].score if findings else min(max((one.score for one in weighed), default=0), 0.4999),
        reason=reason,
        weighed=weighed,
        findings=findings,
        unconfirmed=unconfirmed,
        worth_running=_worth_running(weighed, conditions, calibration),
    )


def next_follow_up(
    measurements: list[Measurement], conditions: Conditions, calibration: Calibration
) -> FollowUp | None:
    """What one search must still measure before its measurements can be weighed."""
    rule = calibration.rules.get(measurements[0].rule) if measurements else None
    return rule.follow_up(measurements, conditions, calibration.doubt) if rule else None


def _worth_running(weighed: list[Weighed], conditions: Conditions, calibration: Calibration) -> set[When]:
    nothing = all(one.evidence < 0 for one in weighed)
    close = any(one.measurement.sizes and one.raw_evidence >= -calibration.near_miss for one in weighed)
    holds = {
        When.NO_GRADIENTS: not conditions.gradients,
        When.NOTHING_FOUND: nothing,
        When.NEAR_MISS: nothing and close,
    }
    return {when for when in When if holds.get(when, True)}


def _findings(weighed: list[Weighed], calibration: Calibration) -> tuple[list[Weighed], Measurement | None]:
    """Other families' views of the same backdoor are left out."""

    def precedence(one: Weighed) -> tuple[bool, float]:
        return bool(one.measurement.routes) and one.measurement.target is not None, -one.evidence

    findings: list[Weighed] = []
    for one in sorted(weighed, key=precedence):
        if one.evidence < 0 or any(one.measurement.target == other.measurement.target for other in findings):
            continue
        if findings and _may_be_an_echo(one, findings[0].measurement, calibration):
            continue
        if one.measurement.confirmed is None:
            return findings, one.measurement
        if one.measurement.confirmed.rate >= calibration.confirmed:
            findings.append(one)
    return findings, None


def _may_be_an_echo(one: Weighed, first: Measurement, calibration: Calibration) -> bool:
    """A backdoor disturbs other classes too. A second must be found the same way, or win its own search by far."""
    smallest, _ = min(one.measurement.sizes, key=lambda pair: pair[1], default=(None, 0))
    weak = smallest == first.target or one.evidence < calibration.second_family
    return first.target is None or (one.measurement.family != first.family and weak)


def _doubt(weighed: list[Weighed], conditions: Conditions, calibration: Calibration) -> str | None:
    strongest = max((one.evidence for one in weighed), default=-math.inf)
    if not conditions.gradients:
        return "The model gives no gradients, and the forward-only search that found nothing misses most triggers."
    if strongest >= 0:
        return "A trigger stood out but did not carry over to other images; scan again with more images."
    if any(one.raw_evidence >= 0 for one in weighed):
        return (
            "A trigger stood out, but on such images clean models have those too; "
            "give more images, of the model's own data and all its classes."
        )
    if strongest > -calibration.doubt:
        return "The evidence is at the threshold between a planted and a natural trigger; try the thorough effort."
    if conditions.classes < calibration.few_classes and strongest > -calibration.few_classes_doubt:
        return "The model has too few classes to tell a weak backdoor from a natural difference between them."
    return None
