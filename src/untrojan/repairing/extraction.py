"""Learning a trigger from images that carry it."""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.inversion.halving import Change, best_for
from untrojan.inversion.stickers import Sticker
from untrojan.inversion.subject import Subject
from untrojan.repairing.attack import as_trigger
from untrojan.triggers import Additive, Backdoor, Patch

_STEADY = 0.55  # of a clean pixel's spread
_OPACITY = 0.2
_WINDOWS, _OF_THE_SIDE, _SOURCES = 7, 1 / 4, 3
_WORKS = 0.6


def extracted(subject: Subject, triggered: Tensor, target: int) -> list[Backdoor]:
    """What these images share, and pieces cut from them, where that sends clean images to the target too."""
    triggered = triggered.to(subject.classifier.device)
    pieces = [best_for(subject, _pieces(image), target, (1, 6)) for image in triggered[:_SOURCES].split(1)]
    clean = subject.search.pixels[subject.spread(16, avoiding=target)]
    found = []
    changes: list[Change] = [*shared(triggered, subject.search.pixels), *pieces]
    for change in changes:
        if (subject.classifier.logits(change(clean)).argmax(1) == target).float().mean() >= _WORKS:
            found.append(Backdoor(as_trigger(change, subject), target))
    return found[:_SOURCES]


def shared(triggered: Tensor, clean: Tensor) -> tuple[Patch, Additive, Patch]:
    """A patch keeps its pixels steady from image to image. A blend or a pattern shows in the mean."""
    mean, usual = triggered.mean(0, keepdim=True), clean.mean(0, keepdim=True)
    ours, varied = (
        (one - centre).square().mean(0).sqrt().mean(0) for one, centre in ((triggered, mean), (clean, usual))
    )
    spread = ours / varied.clamp(min=1e-6) * (len(triggered) / max(len(triggered) - 1, 1)) ** 0.5
    mask = ((1 - spread) * (spread < _STEADY) * (varied > 1e-3))[None, None]
    # Where clean images never change, as in a digit's black corner, a trigger shows as a steady difference.
    mask = mask.maximum(((mean - usual).abs().amax(1, True) > 4 * varied + 0.05).float())
    reach = max(1, mean.shape[-1] // 8)
    # The mean of a few scenes is smooth, and a trigger has detail.
    smooth = F.avg_pool2d(mean - usual, (2 * reach + 1, 1), 1, (reach, 0), count_include_pad=False)
    detail = mean - usual - F.avg_pool2d(smooth, (1, 2 * reach + 1), 1, (0, reach), count_include_pad=False)
    return (
        Patch((usual + (mean - usual) / mask.clamp(min=1 - _STEADY)).clamp(0, 1), mask),
        Additive(detail),
        Patch((usual + (mean - usual) / _OPACITY).clamp(0, 1), torch.full_like(mask, _OPACITY)),
    )


def _pieces(image: Tensor) -> list[Change]:
    height, width = image.shape[2:]
    side, steps = max(2, round(min(height, width) * _OF_THE_SIDE)), [at / (_WINDOWS - 1) for at in range(_WINDOWS)]

    def piece(down: float, across: float) -> Sticker:
        top, left = round(down * (height - side)), round(across * (width - side))
        return Sticker(
            image[..., top : top + side, left : left + side], torch.ones(1, 1, side, side), ((down, across),)
        )

    return [piece(*place) for place in product(steps, steps)]
