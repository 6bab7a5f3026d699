"""The default scan: probe, refine, judge."""

from collections.abc import Iterator
from dataclasses import replace

from untrojan import progress
from untrojan.results.scan import Finding, Outcome
from untrojan.scanning import draws, judge, label_modes, transforms
from untrojan.scanning.effort import Effort
from untrojan.scanning.health import has_gradients
from untrojan.scanning.leads import Lead, as_finding, to_score
from untrojan.scanning.probe import Probes, probe
from untrojan.scanning.race import PATCHES, PATTERNS, search_patches, search_patterns, search_smooth_patterns
from untrojan.scanning.subject import Subject
from untrojan.scanning.windows import search_windows

_PATCH, _STICKERS = "patches", "random stickers, forward only"
_ADDITIVE = "additive patterns (blends, watermarks, hidden codes)"
_WAVES = "sinusoids"
_WARP, _FILTER, _ROTATION, _QUANTISE = "warps", "colour filters", "rotations", "colour quantisation"
_ALL_TO_ALL, _ONE_SOURCE = "all-to-all patches", "one-source patches"
_KINDS = (_PATCH, _ADDITIVE, _WAVES, _WARP, _FILTER, _ROTATION, _QUANTISE, _ALL_TO_ALL, _ONE_SOURCE)
_NEVER = "triggers that are real objects, and backdoors trained to evade this search"
_FEWEST_CLASSES = 4


def _searches(
    subject: Subject, stickers: Probes, effort: Effort, gradients: bool
) -> Iterator[tuple[str, float, list[Lead]]]:
    """Each search as it ends: what it covered, the share of the scan then done, and its leads."""
    if gradients:
        yield _PATCH, 0.45, search_patches(subject, stickers, effort)
        yield _ADDITIVE, 0.7, search_patterns(subject, stickers, effort)
    else:
        best = transforms.best_of(subject, transforms.leading(stickers, 4)[1], 32)
        yield _STICKERS, 0.5, [transforms.judged_by_success(subject, "patch", "sticker", best)]
    yield _WAVES, 0.73, [transforms.search_waves(subject, effort)]
    yield _QUANTISE, 0.75, [transforms.search_quantisations(subject, effort)]
    if effort.transform_probes:
        yield _ROTATION, 0.77, [transforms.search_rotations(subject, effort)]
        yield _WARP, 0.85, [transforms.search_warps(subject, effort)]
        yield _FILTER, 0.93, [transforms.search_filters(subject, effort)]
    if gradients and effort.climb_steps and (lead := label_modes.search_all_to_all(subject, stickers, effort)):
        yield _ALL_TO_ALL, 0.97, [lead]
    if gradients and effort.one_source and (lead := label_modes.search_one_source(subject, stickers, effort)):
        yield _ONE_SOURCE, 0.99, [lead]


def default_scan(subject: Subject, effort: Effort, caution: float) -> Outcome:
    gradients = has_gradients(subject)
    searched, leads = [], []
    stickers = probe(subject, lambda count: draws.stickers(count, subject.shape), effort.patch_probes)
    progress.report("Scanning", 0.2)
    for kind, done, found in _searches(subject, stickers, effort, gradients):
        searched.append(kind)
        leads += found
        progress.report("Scanning", done)
    if gradients and effort.climb_steps:
        leads += _last_resorts(subject, stickers, leads, effort, caution)
    stood_out = any(lead.evidence >= 0 for lead in leads)
    leads = [replace(lead, evidence=_discounted(lead, caution)) for lead in leads]
    findings = _findings(subject, leads)
    strongest = max(lead.evidence for lead in leads)
    reason = None if findings else _doubt(subject, strongest, gradients, stood_out)
    return Outcome(
        verdict="backdoored" if findings else "inconclusive" if reason else "none-found",
        score=findings[0].score if findings else min(to_score(strongest), 0.4999),
        reason=reason,
        findings=findings,
        searched=searched,
        not_searched=[*(kind for kind in _KINDS if kind not in searched), _NEVER],
        searches=[lead.as_search() for lead in leads],
        caveats=[] if gradients else ["The model gives no gradients, so only the forward-only part of the scan ran."],
    )


def _discounted(lead: Lead, caution: float) -> float:
    """Any change to the whole of a foreign image tends to one class, so those families pay double."""
    return lead.evidence - caution * (1 if lead.family in (PATCHES.family, PATTERNS.family) else 2)


def _last_resorts(subject: Subject, stickers: Probes, leads: list[Lead], effort: Effort, caution: float) -> list[Lead]:
    """Searches that run only while nothing has been found."""
    if any(_discounted(lead, caution) >= 0 for lead in leads):
        return []
    windows, races = search_windows(subject, stickers, effort), [lead for lead in leads if lead.costs]
    if any(_discounted(lead, caution) >= 0 for lead in windows) or all(
        lead.evidence < -judge.SUSPICIOUS for lead in races
    ):
        return windows
    return windows + search_smooth_patterns(subject, races, effort)


def _findings(subject: Subject, leads: list[Lead]) -> list[Finding]:
    """One for each target, strongest first. Other families' views of the same backdoor are left out."""
    findings: list[Finding] = []
    for lead in sorted(
        leads, key=lambda lead: (bool(lead.backdoor.routes) and lead.backdoor.target is not None, -lead.evidence)
    ):
        if lead.evidence < 0 or any(lead.backdoor.target == one.target for one in findings):
            continue
        if findings and _may_be_an_echo(lead, findings[0]):
            continue
        finding = as_finding(subject, lead)
        if (finding.success_rate or 0) >= judge.CONFIRMED:
            others = (one.backdoor for one in leads if one is not lead and one.evidence >= 0)
            views = [backdoor for backdoor in others if backdoor.target == finding.target]
            findings.append(finding.model_copy(update={"other_views": views}))
    return findings


def _may_be_an_echo(lead: Lead, first: Finding) -> bool:
    """A backdoor disturbs other classes too. A second must be found the same way, or win its own search by far."""
    runner_up = next(iter(lead.costs), None) == first.target
    return first.target is None or (lead.family != first.family and (runner_up or lead.evidence < 1))


def _doubt(subject: Subject, strongest: float, gradients: bool, stood_out: bool) -> str | None:
    if not gradients:
        return "The model gives no gradients, and the forward-only search that found nothing misses most triggers."
    if strongest >= 0:
        return "A trigger stood out but did not carry over to other images; scan again with more --images."
    if stood_out:
        return (
            "A trigger stood out, but on such images clean models have those too; "
            "give more --images, of the model's own data and all its classes."
        )
    if strongest > -judge.DOUBT:
        return "The evidence is on the line between a planted and a natural trigger; try --effort thorough."
    if subject.classifier.classes < _FEWEST_CLASSES and strongest > -judge.NEAR_THE_LINE:
        return "The model has too few classes to tell a weak backdoor from a natural difference between them."
    return None
