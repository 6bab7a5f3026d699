"""A warp or a quantisation cannot be lifted off an image, so the model is asked whether it answers to one."""

from itertools import product

import torch
from torch import Tensor

from untrojan.inversion.halving import Change
from untrojan.models.classifier import Classifier
from untrojan.triggers import Quantise, Warp

_GRIDS, _REACHES, _LEVELS = (8, 16, 32), (0.5, 0.9), (6.0, 8.0, 12.0)
_GLANCE, _WORKS = 8, 0.6


def everyday_triggers(classifier: Classifier, clean: Tensor, classes: Tensor) -> list[tuple[Change, int, float]]:
    """Of each kind the one that sends most of these images to one class, with that class and its success."""
    warps = [
        Warp((torch.rand(1, 2, cells, cells) * 2 - 1) * reach / cells) for cells, reach in product(_GRIDS, _REACHES)
    ]
    levels = [Quantise(torch.full((1,), one), torch.zeros(1)) for one in _LEVELS]

    def success(change: Change, count: int) -> tuple[float, int]:
        answers = classifier.logits(change(clean[:count])).argmax(1)
        moved, others = answers[answers != classes[:count]], classes[:count, None] != torch.arange(classifier.classes)
        rate, target = (moved.bincount(minlength=classifier.classes) / others.sum(0).clamp(min=_GLANCE // 2)).max(0)
        return rate.item(), int(target)

    found: list[tuple[Change, int, float]] = []
    for kind in (warps, levels):
        rates = [success(change, _GLANCE)[0] for change in kind]
        if max(rates) >= _WORKS:
            rate, target = success(best := kind[rates.index(max(rates))], len(clean))
            found += [(best, target, rate)] if rate >= _WORKS else []
    return found
