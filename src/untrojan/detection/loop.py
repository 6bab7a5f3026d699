"""The default scan: run each search that the decision thinks worth running, and report what it decides."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from untrojan.core import progress
from untrojan.detection.conditions import measure_conditions, with_corruption
from untrojan.detection.confirmation import as_finding, confirmed
from untrojan.detection.decision.calibration import Calibration, shipped_calibration
from untrojan.detection.decision.decide import Decision, Weighed, decide, next_follow_up
from untrojan.detection.decision.follow_ups import When
from untrojan.detection.everyday_search import EverydaySearch
from untrojan.detection.queries import searching
from untrojan.detection.search import Search, Workspace
from untrojan.detection.searches import SEARCHES
from untrojan.inversion.subject import Subject
from untrojan.inversion.views import published
from untrojan.models.black_box import OutOfQueries
from untrojan.models.classifier import Classifier
from untrojan.results.measurement import Conditions, Measurement
from untrojan.results.scan import Finding, Outcome, SearchSummary

_NEVER = "triggers that are real objects, and backdoors trained to evade this search"
_NO_GRADIENTS = "The model gives no gradients, so only the forward-only part of the scan ran."
_log = logging.getLogger(__name__)


def default_scan(
    subject: Subject, effort: str, images: int, generated: bool, aimed_at: Sequence[int], until_found: bool
) -> Outcome:
    calibration, conditions = shipped_calibration(), measure_conditions(subject, effort, images, generated)
    workspace, decision = Workspace(subject, conditions, aimed_at), decide([], conditions, calibration)
    planned = [
        one for one in SEARCHES if _suits(one, conditions) and one.when in {*decision.worth_running, When.NEAR_MISS}
    ]
    measurements: list[Measurement] = []
    screened: set[str] = set()  # these have searched even if they dropped every draw
    for number, search in enumerate(planned, 1):
        if search.when in decision.worth_running:
            workspace.leading = [one.measurement for one in sorted(decision.weighed, key=lambda one: -one.raw_evidence)]
            workspace.found = [one.measurement.target or 0 for one in decision.findings]
            with searching(subject.classifier):
                if len(workspace.found) < subject.objective.targets:
                    measurements += run_search(search(workspace), conditions, calibration)
                    screened |= {search.name} if issubclass(search, EverydaySearch) else set()
            decision = decide(measurements, conditions, calibration)
        with suppress(OutOfQueries):  # what is left unconfirmed is no finding
            while decision.unmeasured or decision.unconfirmed(finished=number == len(planned)):
                if decision.unmeasured:
                    count = workspace.effort.corrupted_images
                    conditions = with_corruption(conditions, decision.unmeasured, subject, count)
                else:
                    next_one = decision.unconfirmed(finished=True)
                    measurements = [confirmed(subject, one) if one is next_one else one for one in measurements]
                decision = decide(measurements, conditions, calibration)
        if until_found and decision.findings:
            break
        progress.report("Scanning", sum(one.share for one in planned[:number]) / sum(one.share for one in planned))
    return _outcome(subject.classifier, decision, measurements, screened, conditions, calibration)


def _suits(search: type[Search], conditions: Conditions) -> bool:
    able = conditions.task in search.tasks and (conditions.gradients or not search.needs_gradients)
    return able and conditions.effort in search.budgets and not (search.large_only and conditions.small)


def run_search(search: Search, conditions: Conditions, calibration: Calibration) -> list[Measurement]:
    """A search's measurements, with all that the decision needs to weigh them."""
    measurements = search.run()
    while request := next_follow_up(measurements, conditions, calibration):
        measurements = search.follow_up(request, measurements)
    _log.info("Search %s measured %s", search.name, measurements)
    return measurements


def _outcome(
    classifier: Classifier,
    decision: Decision,
    measurements: list[Measurement],
    screened: set[str],
    conditions: Conditions,
    calibration: Calibration,
) -> Outcome:
    ran = screened | {one.search for one in measurements}
    skipped = [one for one in SEARCHES if one.name not in ran and conditions.task in one.tasks]
    return Outcome(
        verdict=decision.verdict,
        score=decision.score,
        reason=decision.reason,
        comparison=calibration.comparison(decision.score, conditions),
        findings=[_finding(classifier, one, decision, conditions, calibration) for one in decision.findings],
        weaknesses=[
            _finding(classifier, one, decision, conditions, calibration)
            for one in decision.weaknesses
            if one.measurement.confirmed
        ],
        searched=[one.description for one in SEARCHES if one.name in ran],
        not_searched=[*(one.description for one in skipped), _NEVER],
        searches=[_summary(one) for one in decision.weighed],
        measurements=[
            one.model_copy(update={"backdoor": one.backdoor and one.backdoor.on_cpu()}) for one in measurements
        ],
        conditions=conditions,
        caveats=[] if conditions.gradients else [_NO_GRADIENTS],
    )


def _finding(
    classifier: Classifier, found: Weighed, decision: Decision, conditions: Conditions, calibration: Calibration
) -> Finding:
    measurement, rule = found.measurement, calibration.rule(found.measurement.rule, conditions)
    assert rule
    others = (one.measurement for one in decision.weighed if one is not found and one.evidence >= 0)
    views = [
        published(classifier, one.backdoor).on_cpu()
        for one in others
        if one.backdoor and one.target == measurement.target
    ]
    finding = as_finding(classifier, measurement, found.score, rule.describe(measurement, conditions))
    return finding.model_copy(update={"other_views": views})


def _summary(weighed: Weighed) -> SearchSummary:
    one = weighed.measurement
    sizes = {target: round(size, 4) for target, size in sorted(one.sizes, key=lambda pair: pair[1])}
    success = one.unseen.rate if one.unseen else None
    return SearchSummary(family=one.family, score=weighed.score, unit=one.unit, costs=sizes, success=success)
