"""Patches and additive patterns: race the suspect classes for the smallest trigger, and compare the costs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.scanning import judge
from untrojan.scanning.effort import Effort, Heat
from untrojan.scanning.leads import Lead
from untrojan.scanning.probe import Probes
from untrojan.scanning.refine import Attempts, refine
from untrojan.scanning.scout import scout
from untrojan.scanning.spaces import AdditiveSpace, PatchSpace, SmoothSpace, Space
from untrojan.scanning.subject import Subject
from untrojan.triggers import Additive, Backdoor, Patch, Trigger

_RIVALS = 3
Support = Callable[[Trigger, int], float]  # further evidence on a class, beside its cost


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
SMOOTH_PATTERNS = Track(
    "smooth", SmoothSpace(), judge.SMOOTH, 0.06, (5e-4, 0.4), "RMS, in 255ths", 255,
    lambda like: Additive(torch.zeros_like(like)),
)  # fmt: skip


def search_patches(subject: Subject, stickers: Probes, effort: Effort) -> list[Lead]:
    def support(_trigger: Trigger, target: int) -> float:
        gains = stickers.class_gains
        others = gains.index_fill(0, torch.tensor(target), 0).max().clamp(min=1e-6)
        return judge.prominence_support((gains[target] / others).item())

    targets = _shortlist([stickers.class_gains], stickers.rises, effort.patch_heats[0].runners)
    starts = PATCHES.space.sized(stickers.best_for(targets), PATCHES.start)
    return _race_classes(subject, PATCHES, targets, starts, support, effort.patch_heats, effort)


def search_patterns(subject: Subject, stickers: Probes, effort: Effort) -> list[Lead]:
    def support(trigger: Trigger, target: int) -> float:
        return judge.foreignness_support(subject.foreignness(trigger, target))

    scouts = scout(subject, effort.scouts)
    targets = _shortlist([scouts.class_gains, stickers.class_gains], scouts.rises, effort.additive_heats[0].runners)
    # A scout that works for another class is a worse start than none.
    theirs = scouts.gains[:, :-1].argmax(1)[scouts.gains[:, targets].argmax(0)] == targets
    warm = scouts.best_for(targets).tensors()["delta"]
    starts = Additive(warm.where(theirs.view(-1, 1, 1, 1), 0.005 * torch.randn_like(warm)))
    return _race_classes(subject, PATTERNS, targets, starts, support, effort.additive_heats, effort)


def search_smooth_patterns(subject: Subject, races: list[Lead], effort: Effort) -> list[Lead]:
    """The finalists of those races again. A blended picture needs no fine detail, and natural triggers do."""
    in_turn = zip(*(lead.costs for lead in sorted(races, key=lambda lead: -lead.evidence)), strict=False)
    targets = torch.tensor(list(dict.fromkeys(chain(*in_turn)))[: effort.smooth_heats[0].runners])
    starts = SMOOTH_PATTERNS.blank(subject.search.pixels[: len(targets)])
    return _race_classes(subject, SMOOTH_PATTERNS, targets, starts, lambda *_: 0.0, effort.smooth_heats, effort)


def _shortlist(suspicions: list[Tensor], rises: Tensor, count: int) -> Tensor:
    """The leading suspects; then, as their rivals, the classes that rise most easily, and one drawn at random."""
    places = torch.stack([one.argsort(descending=True).argsort() for one in suspicions]).amin(0)
    chosen = dict.fromkeys(places.argsort(stable=True)[: count * 3 // 5].tolist())
    for ranked, upto in ((rises.argsort(descending=True), count - 1), (torch.randperm(len(rises)), count)):
        chosen |= dict.fromkeys([at for at in ranked[: 2 * count].tolist() if at not in chosen][: upto - len(chosen)])
    return torch.tensor(list(chosen))


def race(subject: Subject, track: Track, attempts: Attempts, heats: tuple[Heat, Heat]) -> Attempts:
    """The finalists, cheapest first. The first runner, the prime suspect, is always among them."""
    opening, final = heats
    attempts = refine(subject, track.space, attempts, opening.steps, opening.images, track.bounds, (1.0, 0.8))
    attempts = attempts[attempts.cost.index_fill(0, torch.tensor(0), 0).argsort(stable=True)[: final.runners]]
    attempts = refine(subject, track.space, attempts, final.steps, final.images, track.bounds, (0.8, 0.25))
    return attempts.cheapest(final.runners)


def _race_classes(
    subject: Subject,
    track: Track,
    targets: Tensor,
    starts: Trigger,
    support: Support,
    heats: tuple[Heat, Heat],
    effort: Effort,
) -> list[Lead]:
    def weigh(finalists: Attempts, rank: int) -> tuple[float, int]:
        costs = finalists.cost.tolist()
        weight = evidence(subject, track.rule, [costs.pop(rank), *costs], effort)
        if -judge.MOST_SUPPORT < weight < 1:  # elsewhere it would change nothing
            weight += support(finalists.triggers[rank], int(finalists.aims[rank].max()))
        return weight, rank

    finalists = race(subject, track, Attempts.begin(subject.aims_at(targets), starts, track.start), heats)
    weight, rank = max(weigh(finalists, 0), weigh(finalists, 1))
    for _ in range(effort.rematches):
        if abs(weight) >= judge.NEAR_THE_LINE or _two_backdoors(subject, track, finalists, effort):
            break
        finalists = _rematch(subject, track, finalists, heats[1])
        weight, rank = max(weigh(finalists, 0), weigh(finalists, 1))
    weights = dict(enumerate(_two_backdoors(subject, track, finalists, effort))) or {rank: weight}
    return [lead_from(subject, track, finalists, rank, weight) for rank, weight in weights.items()]


def evidence(subject: Subject, rule: judge.CostRule, costs: list[float], effort: Effort) -> float:
    side = math.sqrt(math.prod(subject.shape[1:]))
    return rule.evidence(costs[0], costs[1 : 1 + _RIVALS], side, subject.classifier.classes, effort.short)


def _rematch(subject: Subject, track: Track, finalists: Attempts, heat: Heat) -> Attempts:
    """Longer and steadier, so that no class looks dear only because its search had not settled."""
    again = refine(subject, track.space, finalists, heat.steps, heat.images + 2, track.bounds, (0.7, 0.2))
    return again.cheapest(len(again.cost))


def _two_backdoors(subject: Subject, track: Track, finalists: Attempts, effort: Effort) -> list[float]:
    """The evidence on the two cheapest classes, if the runner-up is no rival but a backdoor too.

    A backdoor's own pixels can often be bent towards another class; a second backdoor has other pixels.
    """
    costs, triggers = finalists.cost.tolist(), finalists.triggers
    if len(costs) <= _RIVALS + 1 or costs[1] > 2.5 * costs[0]:
        return []
    first, second = getattr(triggers, str(triggers.strength_field))[:2].flatten(1)
    weights = [evidence(subject, track.rule, [cost, *costs[2:]], effort) for cost in costs[:2]]
    return weights if F.cosine_similarity(first, second, 0).abs() < 0.15 and weights[1] > judge.NEAR_THE_LINE else []


def lead_from(subject: Subject, track: Track, finalists: Attempts, rank: int, weight: float) -> Lead:
    chosen = finalists[rank : rank + 1]
    if weight > -judge.DOUBT:  # the smallest trigger works four times in five; show one that works nearly always
        roomier = Attempts.begin(chosen.aims, chosen.triggers, min(1.5 * chosen.cost.item(), track.bounds[1]))
        chosen = refine(subject, track.space, roomier, 10, 4, None, (0.5, 0.2))
    targets = finalists.aims.amax(1).tolist()
    costs = [round(cost * track.scale, 4) for cost in finalists.cost.tolist()]
    rivals = (costs[:rank] + costs[rank + 1 :])[:_RIVALS]
    why = (
        f"The smallest {track.family} trigger for this class measures {costs[rank]:.2g} ({track.unit}); "
        f"the cheapest other classes need {', '.join(f'{cost:.3g}' for cost in rivals)}."
    )
    by_class = dict(zip(targets, costs, strict=True))
    return Lead(track.family, Backdoor(chosen.triggers, targets[rank]), weight, why, track.unit, by_class)
