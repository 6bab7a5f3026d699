"""Suspects for a whole-image pattern, at a cost that does not grow with the number of classes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.scanning.effort import Heat
from untrojan.scanning.probe import Probes, tried
from untrojan.scanning.spaces import AdditiveSpace
from untrojan.scanning.subject import Subject
from untrojan.triggers import Additive

_RMS = 0.03


def scout(subject: Subject, heat: Heat) -> Probes:
    """Patterns that move the logits where clean images do not. Random ones hardly touch a blend's detector."""
    space, radius = AdditiveSpace(), torch.full((heat.runners,), _RMS)
    patterns = space.sized(Additive(torch.randn(heat.runners, *subject.shape)), radius)
    heading = torch.zeros(heat.runners, subject.classifier.classes)
    momentum = torch.zeros_like(patterns.delta)
    for _ in range(heat.steps):
        rows = torch.randint(len(subject.search), (heat.runners * heat.images,))
        moves, slope = _push(subject, patterns.each(heat.images), rows, heading.repeat_interleave(heat.images, 0))
        heading = moves.unflatten(0, (heat.runners, -1)).mean(1)
        slope = slope.unflatten(0, (heat.runners, -1)).sum(1)
        momentum = 0.6 * momentum + F.normalize(slope.flatten(1), eps=1e-20).view_as(slope)
        patterns = space.step(patterns, {"delta": momentum}, radius, 1.5)
    return tried(subject, patterns, 2 * heat.images)


def _push(subject: Subject, patterns: Additive, rows: Tensor, headings: Tensor) -> tuple[Tensor, Tensor]:
    """How each image's logits have moved, and the gradient that takes them further that way."""
    clean = subject.search.logits[rows]

    def reward(logits: Tensor, part: slice) -> Tensor:
        return (subject.surprise.unusual(headings[part] + 0.5 * (logits.detach() - clean[part])) * logits).sum()

    logits, slope = subject.classifier.gradient(patterns(subject.search.pixels[rows]), reward)
    return logits - clean, slope
