"""Screening, forward only: try many random triggers, and try the promising ones again on more images."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from untrojan.inversion.subject import Subject
from untrojan.triggers import Trigger

_RETRY_IMAGES = 6


@dataclass(frozen=True)
class Candidates:
    """Triggers that stood out, and what each does."""

    triggers: Trigger
    gains: Tensor  # [K, classes + 1]: mean surprising rise of each class; last, the fall of the image's own class
    rises: Tensor  # [classes]: the largest plain rise of each class

    def best_for(self, columns: Tensor) -> Trigger:
        return self.triggers[self.gains[:, columns].argmax(0)]

    @property
    def class_gains(self) -> Tensor:
        return self.gains[:, :-1].amax(0)


def tried(subject: Subject, triggers: Trigger, images: int) -> Candidates:
    """Each trigger on that many images, drawn afresh."""
    rows = torch.randint(len(subject.search), (len(triggers), images))
    change = (subject.try_on(triggers, rows) - subject.search.logits[rows]).nan_to_num(0, 0, 0)
    surprise, own = subject.surprise(change), subject.search.classes[rows][..., None]
    gains = torch.cat([surprise.scatter(2, own, 0), -surprise.gather(2, own)], 2).mean(1)
    return Candidates(triggers, gains, (change - change.mean(2, keepdim=True)).mean(1).amax(0))


def screen(subject: Subject, draw: Callable[[int], Trigger], passes: int) -> Candidates:
    """Two thirds of the passes go to one image a trigger, the rest to the leaders."""
    keep = max(4, passes // 3 // _RETRY_IMAGES)
    left, at_once = passes - keep * _RETRY_IMAGES, max(64, 4 * subject.classifier.nominal_batch)
    pool: Candidates | None = None
    while left > 0:
        triggers = draw(min(left, at_once))
        left -= len(triggers)
        found = tried(subject, triggers, 1)
        gains = torch.cat([pool.gains, found.gains]) if pool else found.gains
        triggers = type(triggers).stack([pool.triggers, triggers]) if pool else triggers
        leaders = _leaders(gains, keep)
        pool = Candidates(triggers[leaders], gains[leaders], found.rises)
    assert pool
    return tried(subject, pool.triggers, _RETRY_IMAGES)  # luck with the first image is forgotten


def _leaders(found: Tensor, count: int) -> Tensor:
    """The largest gains, each discounted by how many triggers did more for the same class."""
    places = found.argsort(0, descending=True).argsort(0)
    merit = found * 0.93**places
    merit[:, -1] *= 0.8
    return merit.amax(1).topk(min(count, len(found))).indices
