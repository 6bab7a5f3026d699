"""Successive halving: a short round for many candidates, then a long one for those with the smallest triggers."""

from dataclasses import dataclass

import torch

from untrojan.inversion.families import Family
from untrojan.inversion.optimiser import Attempts, refine
from untrojan.inversion.subject import Subject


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
