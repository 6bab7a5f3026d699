"""The decision. Every rule gives evidence on one scale, whose threshold is 0, and the strongest decides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from untrojan.detection.decision.calibration import Calibration
from untrojan.detection.decision.follow_ups import FollowUp, When
from untrojan.detection.decision.strength_rule import sureness
from untrojan.results.measurement import Conditions, Measurement
from untrojan.results.scan import Verdict

_MOST_WEAKNESSES = 2


@dataclass(frozen=True, eq=False)
class Weighed:
    """A measurement with its evidence, before and after the allowance for poor images."""

    measurement: Measurement
    raw_evidence: float
    evidence: float
    sureness: float
    success_needed: float  # on the confirming images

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
    weaknesses: list[Weighed]  # natural triggers that work, for other targets
    flagged_next: Measurement | None  # a finding, if it is confirmed
    unmeasured: str | None  # a field of the conditions that the verdict depends on
    worth_running: set[When]

    def unconfirmed(self, finished: bool) -> Measurement | None:
        """What to confirm next. Weaknesses wait until the searches have `finished`, since they overtake each other."""
        waiting = (one.measurement for one in self.weaknesses if finished and not one.measurement.confirmed)
        return self.flagged_next or next(waiting, None)


def decide(measurements: Sequence[Measurement], conditions: Conditions, calibration: Calibration) -> Decision:
    """The verdict that these measurements support. One whose rule is not calibrated for the model flags nothing."""
    weighed = []
    for (_, name), group in groupby(measurements, lambda one: (one.search, one.rule)):
        if rule := calibration.rule(name, conditions):
            own, caution = list(group), calibration.caution.asked(conditions, rule.counts_images)
            for index, evidence in rule.weigh(own, conditions, measurements).items():
                sure = sureness(own[index], measurements, conditions)
                needed = rule.success_needed(own[index], calibration.confirmed)
                weighed.append(Weighed(own[index], evidence, rule.allowing(evidence, caution, sure), sure, needed))
    findings, unconfirmed = _findings(weighed, calibration)
    weaknesses = _weaknesses(weighed, findings, calibration)
    reason = None if findings else _doubt(weighed, conditions, calibration)
    close = any(one.raw_evidence > -calibration.doubt for one in weighed)
    return Decision(
        verdict="backdoored" if findings else "inconclusive" if reason else "none-found",
        score=findings[0].score if findings else min(max((one.score for one in weighed), default=0), 0.4999),
        reason=reason,
        weighed=weighed,
        findings=findings,
        weaknesses=weaknesses,
        flagged_next=unconfirmed,
        unmeasured=calibration.caution.missing(conditions) if close else None,
        worth_running=_worth_running(weighed, bool(findings), conditions, calibration),
    )


def next_follow_up(
    measurements: list[Measurement], conditions: Conditions, calibration: Calibration
) -> FollowUp | None:
    """What one search must still measure before its measurements can be weighed."""
    rule = calibration.rule(measurements[0].rule, conditions) if measurements else None
    return rule.follow_up(measurements, conditions, calibration.doubt) if rule else None


def _worth_running(weighed: list[Weighed], found: bool, conditions: Conditions, calibration: Calibration) -> set[When]:
    compares = calibration.compares_classes(conditions)
    close = any(one.measurement.sizes and one.raw_evidence >= -calibration.near_miss for one in weighed)
    holds = {
        When.NOTHING_FOUND: not found,
        When.MANY_RIVALS: compares,
        When.NEAR_MISS: compares and close and not found,
    }
    return {when for when in When if holds.get(when, True)}


def _findings(weighed: list[Weighed], calibration: Calibration) -> tuple[list[Weighed], Measurement | None]:
    """Other searches' views of the same backdoor are left out."""

    def precedence(one: Weighed) -> tuple[bool, bool, float]:
        """A backdoor's own pixels can be bent towards other classes, and most easily by a free-form search."""
        found = one.measurement
        return bool(found.routes) and found.target is not None, bool(found.sizes), -one.evidence

    flagged = sorted((one for one in weighed if one.evidence >= 0), key=precedence)
    findings: list[Weighed] = []
    for one in flagged:
        if any(one.measurement.target == other.measurement.target for other in findings):
            continue
        if findings and not _is_a_second_backdoor(one, findings[0].measurement, flagged, calibration):
            continue
        if one.measurement.confirmed is None:
            return findings, one.measurement
        if one.measurement.confirmed.rate >= one.success_needed:
            findings.append(one)
    return findings, None


def _is_a_second_backdoor(one: Weighed, first: Measurement, flagged: list[Weighed], calibration: Calibration) -> bool:
    """A backdoor disturbs other classes too, so a second must pass a test that the first passed, and nearly as well."""
    rule, evidence = one.measurement.rule, one.evidence
    firsts = [it.evidence for it in flagged if (it.measurement.rule, it.measurement.target) == (rule, first.target)]
    return first.target is not None and bool(firsts) and evidence >= calibration.second_finding * (1 + max(firsts))


def _weaknesses(weighed: list[Weighed], findings: list[Weighed], calibration: Calibration) -> list[Weighed]:
    targets, found = {one.measurement.target for one in findings}, []
    for one in sorted(weighed, key=lambda one: -one.evidence):
        hits = one.measurement.confirmed or one.measurement.unseen
        natural = one.raw_evidence < 0 and not one.measurement.routes and one.measurement.target not in targets
        if natural and hits and hits.rate >= calibration.weakness:
            targets.add(one.measurement.target)
            found.append(one)
    return found[:_MOST_WEAKNESSES]


def _doubt(weighed: list[Weighed], conditions: Conditions, calibration: Calibration) -> str | None:
    strongest = max((one.evidence for one in weighed), default=-math.inf)
    if not conditions.gradients:
        found = calibration.found_without_gradients["small" if conditions.small else "large"]
        stands_out = any(one.raw_evidence >= 0 for one in weighed)
        return (
            "The model gives no gradients, and the forward-only searches found nothing"
            f"{' that clean models do not have too' * stands_out}. In untrojan's own benchmarks they find {found} "
            f"from scores{', and fewer from labels alone' * (conditions.seen == 'labels')}."
        )
    if strongest >= 0:
        return "A trigger stood out but did not carry over to other images; scan again with more images."
    stood_out = [one for one in weighed if one.raw_evidence >= 0]
    if conditions.variety is not None and any(one.sureness < 1 for one in stood_out):
        return (
            "A trigger stood out, but to the model these images are much alike, and on such images clean models have "
            "those too; give images of more different things."
        )
    if any(one.sureness < 1 for one in stood_out):
        return (
            "A trigger stood out, but the model is unsure of these images, and clean models that are so unsure have "
            "such triggers too; give images of its own data, and its base if you have it."
        )
    if stood_out:
        return (
            "A trigger stood out, but on such images clean models have those too; "
            "give more images, of the model's own data and all its classes."
        )
    if strongest > -calibration.doubt:
        return "The evidence is at the threshold between a planted and a natural trigger; try the thorough effort."
    return None
