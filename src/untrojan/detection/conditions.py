"""Measuring how well the images suit the model. On images unlike its own, a clean model has small triggers."""

import math
import random

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.detection.health import has_gradients
from untrojan.images.outlines import likeness
from untrojan.inversion.collages import collage
from untrojan.inversion.objectives import Collapse
from untrojan.inversion.odds import log_odds
from untrojan.inversion.subject import Subject
from untrojan.models.classifier import Classifier
from untrojan.results.measurement import Conditions
from untrojan.triggers.base import stretch

_PICTURES = 12


def measure_conditions(subject: Subject, effort: str, images: int, generated: bool) -> Conditions:
    """`images` were given, not counting shifted copies."""
    classifier, kind = subject.classifier, subject.classifier.model.kind
    classes, counts = classifier.classes, subject.answers[:images].bincount()
    # Neither an embedding nor a bare label shows how sure the model is.
    blind = classifier.task == "embedding" or kind == "labels"
    return Conditions(
        task=classifier.task,
        seen="labels" if kind == "labels" else "scores" if kind == "scores" else "layers",
        classes=classes,
        side=math.sqrt(math.prod(subject.shape[1:])),
        small=subject.is_small,
        effort=effort,
        gradients=has_gradients(subject),
        images=images,
        generated=generated,
        top_share=0 if classifier.task == "embedding" else counts.max().item() / images,
        crowding=1 if blind else classes * (counts * (counts - 1)).sum().item() / (images * (images - 1)),
        usual_margin=None if blind else subject.usual_margin.item(),
        likeness=likeness(subject.search.pixels) if kind == "scores" else None,
        variety=_variety(subject.classifier, subject.objective) if isinstance(subject.objective, Collapse) else None,
    )


def _variety(classifier: Classifier, objective: Collapse) -> float:
    """To a general backbone all X-rays look alike, and any bold change then outweighs what tells them apart."""
    chance = random.Random(0)
    pictures = torch.cat([collage(chance, classifier.geometry.shape) for _ in range(_PICTURES)])
    distances = (F.normalize(classifier.logits(pictures)) - objective.centre).square().sum(1)
    return (objective.variance / distances.mean().clamp(min=1e-12)).nan_to_num(0).item()


def _turned(pixels: Tensor) -> Tensor:
    sideways = stretch(pixels[1::2].transpose(2, 3), pixels.shape[2:], "nearest")
    return torch.cat([pixels[::2].flip(2).roll(1, 1), sideways.roll(2, 1)])


def _cut(pixels: Tensor) -> Tensor:
    """For subjects that have no way up and no colour of their own."""
    return pixels.roll((pixels.shape[2] // 2, pixels.shape[3] // 2), (2, 3))


def with_corruption(conditions: Conditions, name: str, subject: Subject, count: int) -> Conditions:
    """With the field of that name measured, on `count` corrupted images."""
    corrupted = {"surer_than_turned": _turned, "surer_than_cut": _cut}[name](subject.search.pixels[:count])
    whole, damaged = (
        log_odds(logits, logits.argmax(1)) for logits in (subject.search.logits, subject.classifier.logits(corrupted))
    )
    return conditions.model_copy(update={name: (whole[:, None] > damaged).float().mean().item()})
