"""Patches and additive patterns: race the suspect classes for the smallest trigger, and compare the costs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.scanning import judge
from untrojan.scanning.effort import Heat
from untrojan.scanning.leads import Lead
from untrojan.scanning.probe import Probes
from untrojan.scanning.refine import Attempts, refine
from untrojan.scanning.spaces import AdditiveSpace, PatchSpace, Space
from untrojan.scanning.subject import Subject
from untrojan.triggers import Additive, Backdoor, Patch, Trigger

_RIVALS = 3


@dataclass(frozen=True)
class Track:
    family: str
    space: Space
    rule: judge.CostRule
    start: float
    bounds: tuple[float, float]
    unit: str
    scale: float  # from a size to that unit
    blank: Callable[[Tensor], Trigger]  # a cold start for each of some images


PATCHES = Track(
    "patch", PatchSpace(), judge.PATCH, 1 / 64, (1e-4, 0.2), "% of the image", 100,
    lambda like: Patch(torch.rand_like(like), torch.full_like(like[:, :1], 1 / 64)),
)  # fmt: skip
PATTERNS = Track(
    "additive", AdditiveSpace(), judge.ADDITIVE, 0.02, (5e-4, 0.25), "RMS, in 255ths", 255,
    lambda like: Additive(0.005 * torch.randn_like(like)),
)  # fmt: skip


def shortlist(ranked: Tensor, count: int) -> Tensor:
    """The leading suspects, and a fifth as many drawn at random from the rest."""
    suspects = count - count // 5
    rest = ranked[suspects:]
    return torch.cat([ranked[:suspects], rest[torch.randperm(len(rest))[: count - suspects]]])


def race(subject: Subject, track: Track, attempts: Attempts, heats: tuple[Heat, Heat]) -> Attempts:
    """The finalists, cheapest first."""
    opening, final = heats
    attempts = refine(subject, track.space, attempts, opening.steps, opening.images, track.bounds, (1.0, 0.8))
    attempts = refine(
        subject, track.space, attempts.cheapest(final.runners), final.steps, final.images, track.bounds, (0.8, 0.25)
    )
    return attempts.cheapest(final.runners)


def race_classes(
    subject: Subject, track: Track, probes: Probes, ranked: Tensor, heats: tuple[Heat, Heat], rematches: int
) -> list[Lead]:
    targets = shortlist(ranked, heats[0].runners)
    starts = track.space.sized(probes.best_for(targets), track.start)
    finalists = race(subject, track, Attempts.begin(subject.aims_at(targets), starts, track.start), heats)
    for _ in range(rematches):
        if abs(evidence(subject, track.rule, finalists.cost.tolist())) >= judge.NEAR_THE_LINE:
            break
        finalists = _rematch(subject, track, finalists, heats[1])
    costs = finalists.cost.tolist()
    leads = [lead_from(subject, track, finalists, 0, evidence(subject, track.rule, costs))]
    if len(costs) > _RIVALS + 1 and _is_second_backdoor(finalists):
        # The runner-up is no rival if it is a backdoor too.
        first, second = (evidence(subject, track.rule, [cost, *costs[2:]]) for cost in costs[:2])
        if second > judge.NEAR_THE_LINE:
            leads = [lead_from(subject, track, finalists, rank, weight) for rank, weight in enumerate((first, second))]
    return leads


def evidence(subject: Subject, rule: judge.CostRule, costs: list[float]) -> float:
    return rule.evidence(costs[0], costs[1 : 1 + _RIVALS], math.sqrt(math.prod(subject.shape[1:])))


def _rematch(subject: Subject, track: Track, finalists: Attempts, heat: Heat) -> Attempts:
    """Longer and steadier, so that no class looks dear only because its search had not settled."""
    again = refine(subject, track.space, finalists, heat.steps, heat.images + 2, track.bounds, (0.7, 0.2))
    return again.cheapest(len(again.cost))


def _is_second_backdoor(finalists: Attempts) -> bool:
    """A backdoor's own pixels can often be bent towards another class; a second backdoor has other pixels."""
    triggers = finalists.triggers
    footprints = getattr(triggers, str(triggers.strength_field))[:2].flatten(1)
    overlap = F.cosine_similarity(footprints[0], footprints[1], 0).abs()
    return bool(overlap < 0.15 and finalists.cost[1] < 4 * finalists.cost[0])


def lead_from(subject: Subject, track: Track, finalists: Attempts, rank: int, weight: float) -> Lead:
    chosen = finalists[rank : rank + 1]
    if weight > -judge.DOUBT:  # the smallest trigger works four times in five; show one that works nearly always
        size = min(1.5 * chosen.cost.item(), track.bounds[1])
        chosen = refine(
            subject, track.space, Attempts.begin(chosen.aims, chosen.triggers, size), 10, 4, None, (0.5, 0.2)
        )
    targets = finalists.aims.amax(1).tolist()
    costs = [round(cost * track.scale, 4) for cost in finalists.cost.tolist()]
    rivals = costs[rank + 1 :][:_RIVALS]
    why = (
        f"The smallest {track.family} trigger for this class measures {costs[rank]:.2g} ({track.unit}); "
        f"the next-cheapest classes need {', '.join(f'{cost:.3g}' for cost in rivals)}."
    )
    by_class = dict(zip(targets, costs, strict=True))
    return Lead(track.family, Backdoor(chosen.triggers, targets[rank]), weight, why, track.unit, by_class)
