"""What the user knows of the trigger: the trigger itself, triggered copies of the images, or other triggered images."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.formats.names import FLAGGED
from untrojan.images.copies import NoCopies
from untrojan.images.imageset import Images, ImageSet, load_images
from untrojan.images.outlines import outlines
from untrojan.measuring.pairs import Pairs, check_target, given_pairs
from untrojan.models.classifier import Classifier
from untrojan.triggers.given import TriggerLike

_LEAST_IMAGES, _MOST_IMAGES = 6, 192
_ALIKE = 0.5  # correlation of a copy with its image, beyond that of two different images


@dataclass(frozen=True)
class Unpaired:
    """Triggered images with no clean copies."""

    triggered: Tensor
    target: int


def read_given(
    original: Classifier,
    sample: ImageSet,
    trigger: TriggerLike | None,
    triggered: Images,
    target: int | None,
    seed: int,
) -> Pairs | Unpaired | None:
    if triggered is None or trigger is not None:
        return given_pairs(original, sample, trigger, triggered, target)
    original.check_classifies(option("triggered"))
    if isinstance(triggered, str | os.PathLike) and Path(triggered, FLAGGED).is_file():  # a trace's folder
        triggered = Path(triggered, FLAGGED)
    pixels = load_images(triggered, original.geometry, _MOST_IMAGES, seed).pixels
    answers = original.predict(pixels)
    if target is None:
        target = int(answers.mode().values)
        if 3 * (answers == target).sum() < 2 * len(answers):
            raise UntrojanError(f"The model sends the triggered images to no one class; add {option('target')}.")
    check_target(original, target, {})
    try:
        pairs = given_pairs(original, sample, None, triggered, target)
    except NoCopies:
        pairs = None
    if pairs and _are_copies(pairs, sample.pixels):
        return pairs
    if (working := answers == target).sum() < _LEAST_IMAGES:
        raise UntrojanError(
            f"Only {int(working.sum())} of the triggered images go to class {target}, and they are no copies of "
            f"{option('images')}; give at least {_LEAST_IMAGES} that do."
        )
    return Unpaired(pixels[working], target)


def _are_copies(pairs: Pairs, others: Tensor) -> bool:
    """Names and rows can match by chance."""
    triggered = outlines(pairs.triggered)
    own, usual = (triggered * outlines(pairs.images.pixels)).sum(1).median(), (triggered @ outlines(others).T).median()
    return bool(torch.lerp(usual, torch.ones(()), _ALIKE) <= own)
