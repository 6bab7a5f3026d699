"""Reasons why a model cannot be judged, or not on these images."""

import torch
from torch import Tensor

from untrojan.scanning import judge
from untrojan.scanning.subject import Subject
from untrojan.triggers.base import stretch

LEAST_IMAGES = 16
_SEAMS = 0.08  # what cutting adds to the familiarity even of foreign images


def unjudgeable(subject: Subject) -> str | None:
    classifier, search = subject.classifier, subject.search
    if not search.logits.isfinite().all():
        return "The model's outputs are not finite numbers; check its weights and --mean and --std."
    first, second = (classifier(search.pixels[:4]) for _ in range(2))
    if (first - second).abs().max() > 1e-3 * first.std(1).mean() + 1e-6:
        return "The model answers differently each time it is shown the same image; switch off its randomness."
    if search.classes.bincount().max() > 0.95 * len(search):
        return (
            "The model gives one class for nearly every image; check --mean, --std and --size, "
            "and give --images of several of its classes."
        )
    return None


def familiarity(subject: Subject, count: int) -> float:
    """How often the model is surer of an image than of a spoilt one. On foreign images that is a coin's toss."""
    pixels, whole = subject.search.pixels[:count], _sureness(subject.search.logits)

    def surer_than_of(spoilt: Tensor) -> float:
        return (whole[:, None] > _sureness(subject.classifier.logits(spoilt))).float().mean().item()

    height, width = pixels.shape[2:]
    sideways = stretch(pixels[1::2].transpose(2, 3), (height, width), "nearest")
    turned = surer_than_of(torch.cat([pixels[::2].flip(2).roll(1, 1), sideways.roll(2, 1)]))
    if turned >= judge.FAMILIAR:
        return turned
    # Some subjects have no way up and no colour of their own, so cut them apart.
    return max(turned, surer_than_of(pixels.roll((height // 2, width // 2), (2, 3))) - _SEAMS)


def _sureness(logits: Tensor) -> Tensor:
    """The log-odds of the answer, which unlike its probability do not round to 1."""
    top, answer = logits.max(1, keepdim=True)
    return top[:, 0] - logits.scatter(1, answer, -torch.inf).logsumexp(1)


def has_gradients(subject: Subject) -> bool:
    if not subject.classifier.differentiable:
        return False
    own = subject.search.classes[:4, None]
    _, slope = subject.classifier.gradient(
        subject.search.pixels[:4], lambda logits, rows: logits.gather(1, own[rows]).sum()
    )
    return bool(torch.count_nonzero(slope.abs() > 1e-12))
