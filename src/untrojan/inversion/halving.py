"""Successive halving: a short round for many candidates, then longer ones for the best of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from untrojan.inversion.families import Family
from untrojan.inversion.optimiser import Attempts, refine
from untrojan.inversion.subject import Subject

type Change = Callable[[Tensor], Tensor]  # a trigger, or something that will become one
_REPEATED = 0.9  # discount for each candidate that does more for the same class


@dataclass(frozen=True)
class Round:
    candidates: int
    steps: int
    images: int  # for each candidate, in each step


@dataclass(frozen=True)
class Trial:
    """A forward-only round."""

    images: int  # for each candidate
    floor: float  # progress below which a candidate is dropped
    glimpsed: bool


def successive_halving(subject: Subject, family: Family, attempts: Attempts, first: Round, last: Round) -> Attempts:
    """The finalists, smallest first. The first candidate, the prime suspect, is always among them."""
    attempts = refine(subject, family.space, attempts, first.steps, first.images, family.bounds, (1.0, 0.8))
    attempts = attempts[attempts.size.index_fill(0, torch.tensor(0), 0).argsort(stable=True)[: last.candidates]]
    attempts = refine(subject, family.space, attempts, last.steps, last.images, family.bounds, (0.8, 0.25))
    return attempts.smallest(last.candidates)


def progress(subject: Subject, changes: Sequence[Change], rows: Tensor) -> Tensor:
    """[changes, rows, targets]: how far each image gets towards each. At 1 it passes for a usual image of it."""
    pixels, at_once = subject.search.pixels[rows], max(1, subject.classifier.batch // len(rows))
    parts = (changes[start : start + at_once] for start in range(0, len(changes), at_once))
    logits = torch.cat([subject.classifier.logits(torch.cat([change(pixels) for change in part])) for part in parts])
    return subject.objective.progress(subject.search.logits[rows], logits.unflatten(0, (len(changes), -1)))


def mean_progress(subject: Subject, changes: Sequence[Change], rows: Tensor) -> Tensor:
    """[changes, targets], over the images that are not there already."""
    others = (~subject.objective.reached(subject.search.logits[rows])).float()
    return (progress(subject, changes, rows) * others).sum(1) / others.sum(0).clamp(min=1)


def leaders(
    subject: Subject, changes: Sequence[Change], trials: Sequence[Trial], ignored: Sequence[int] = ()
) -> tuple[list[int], Tensor]:
    """Forward only: at most the last two, best first, and their mean progress towards the classes not `ignored`."""
    kept = list(range(len(changes)))
    for number, trial in enumerate(trials, 1):
        seen = subject.glimpse if trial.glimpsed else subject
        found = mean_progress(seen, [changes[at] for at in kept], seen.spread(trial.images))
        found = found.index_fill(1, torch.tensor(ignored, dtype=torch.long), -1)
        places = found.argsort(0, descending=True).argsort(0)
        survivors = min(len(kept), 2 if number == len(trials) else max(2, len(kept) // 5))
        best = (found * _REPEATED**places).amax(1).topk(survivors).indices
        best = best[found[best].amax(1) >= trial.floor]
        kept, found = [kept[at] for at in best.tolist()], found[best]
        if not kept:
            break
    return kept, found


def best_for[C: Change](subject: Subject, changes: Sequence[C], target: int, images: Sequence[int]) -> C:
    """The change that does most for one class, in rounds of so many images each."""
    for count in images:
        found = mean_progress(subject, changes, subject.spread(count, avoiding=target))[:, target]
        changes = [changes[at] for at in found.topk(max(1, len(changes) // 4)).indices.tolist()]
    return changes[0]
