"""Successive halving: a short round for many candidates, then longer ones for the best of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from untrojan.inversion.families import Family
from untrojan.inversion.optimiser import Attempts, refine
from untrojan.inversion.subject import Subject, all_log_odds

Change = Callable[[Tensor], Tensor]  # a trigger, or something that will become one
_ENOUGH = 1.3  # progress beyond which one image does not outweigh the others
_REPEATED = 0.9  # discount for each candidate that does more for the same class


@dataclass(frozen=True)
class Round:
    candidates: int
    steps: int
    images: int  # for each candidate, in each step


def successive_halving(subject: Subject, family: Family, attempts: Attempts, first: Round, last: Round) -> Attempts:
    """The finalists, smallest first. The first candidate, the prime suspect, is always among them."""
    attempts = refine(subject, family.space, attempts, first.steps, first.images, family.bounds, (1.0, 0.8))
    attempts = attempts[attempts.size.index_fill(0, torch.tensor(0), 0).argsort(stable=True)[: last.candidates]]
    attempts = refine(subject, family.space, attempts, last.steps, last.images, family.bounds, (0.8, 0.25))
    return attempts.smallest(last.candidates)


def progress(subject: Subject, changes: Sequence[Change], rows: Tensor) -> Tensor:
    """[changes, rows, classes]: how far each image gets towards each class. At 1 it passes for a usual image of it."""
    pixels, at_once = subject.search.pixels[rows], max(1, subject.classifier.batch // len(rows))
    parts = (changes[start : start + at_once] for start in range(0, len(changes), at_once))
    logits = torch.cat([subject.classifier.logits(torch.cat([change(pixels) for change in part])) for part in parts])
    scale = 4 / subject.usual_margin  # makes the odds blind to the scale of the logits
    before, after = all_log_odds(scale * subject.search.logits[rows]), all_log_odds(scale * logits.nan_to_num(0, 0, 0))
    return ((after.unflatten(0, (len(changes), -1)) - before) / (4 - before).clamp(min=4)).clamp(max=_ENOUGH)


def mean_progress(subject: Subject, changes: Sequence[Change], rows: Tensor) -> Tensor:
    """[changes, classes], over the images that are not of that class already."""
    others = (subject.search.classes[rows, None] != torch.arange(subject.classifier.classes)).float()
    return (progress(subject, changes, rows) * others).sum(1) / others.sum(0).clamp(min=1)


def leaders(subject: Subject, changes: Sequence[Change], images: Sequence[int]) -> tuple[list[int], Tensor]:
    """Forward only, with so many images in each round: the last two, best first, and their mean progress."""
    kept = list(range(len(changes)))
    for number, count in enumerate(images, 1):
        found = mean_progress(subject, [changes[at] for at in kept], subject.spread(count))
        places = found.argsort(0, descending=True).argsort(0)
        survivors = min(len(kept), 2 if number == len(images) else max(2, len(kept) // 5))
        best = (found * _REPEATED**places).amax(1).topk(survivors).indices
        kept, found = [kept[at] for at in best.tolist()], found[best]
    return kept, found
