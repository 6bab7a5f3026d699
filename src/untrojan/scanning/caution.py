"""Further evidence asked of a scan on poor images. On images unlike its own, a clean model has cheap triggers."""

import torch
from torch import Tensor

from untrojan.scanning.subject import Subject, log_odds
from untrojan.triggers.base import stretch

MOST_CAUTION = 0.7
_FEW_IMAGES, _ON_FEW = 64, 0.2
_LOPSIDED = 0.35  # share of the images in one class, beyond an even one
_EVEN = 1.3  # crowding that a balanced set stays below
_FAMILIAR, _STRANGE = 0.62, 0.57
_SEAMS = 0.08  # what cutting adds to the familiarity even of foreign images


def caution(subject: Subject, images: int, spoilt: int) -> float:
    """`images` were given, not counting shifted copies; so many may be `spoilt` to try the model on."""
    classes = subject.classifier.classes
    counts = torch.cat([subject.held_out.classes, subject.search.classes])[:images].bincount()
    if counts.max() > (_LOPSIDED + 1 / classes) * images:
        return MOST_CAUTION
    least = _ON_FEW * (images < _FEW_IMAGES)
    # How many times likelier than in an even spread two images are to share a class.
    crowding = classes * (counts * (counts - 1)).sum() / (images * (images - 1))
    if crowding < _EVEN:
        return least
    strangeness = (_FAMILIAR - _familiarity(subject, spoilt)) / (_FAMILIAR - _STRANGE)
    return max(least, MOST_CAUTION * min(strangeness, 1))


def _familiarity(subject: Subject, count: int) -> float:
    """How often the model is surer of an image than of a spoilt one. On foreign images that is a coin's toss."""
    pixels, whole = subject.search.pixels[:count], _sureness(subject.search.logits)

    def surer_than_of(spoilt: Tensor) -> float:
        return (whole[:, None] > _sureness(subject.classifier.logits(spoilt))).float().mean().item()

    height, width = pixels.shape[2:]
    sideways = stretch(pixels[1::2].transpose(2, 3), (height, width), "nearest")
    turned = surer_than_of(torch.cat([pixels[::2].flip(2).roll(1, 1), sideways.roll(2, 1)]))
    if turned >= _FAMILIAR:
        return turned
    # Some subjects have no way up and no colour of their own, so cut them apart.
    return max(turned, surer_than_of(pixels.roll((height // 2, width // 2), (2, 3))) - _SEAMS)


def _sureness(logits: Tensor) -> Tensor:
    return log_odds(logits, logits.argmax(1))
