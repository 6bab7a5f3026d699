"""Piles of images to trace, some of which carry a model's true trigger."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from benchmarks import common
from benchmarks.cases import Case
from benchmarks.finetuned import photos
from untrojan.core.seeding import seeded
from untrojan.models.classifier import Classifier
from untrojan.triggers.backdoor import UNAFFECTED

SIZE, TRUSTED = 1000, 200
RATES = (0.01, 0.04, 0.1)


@dataclass(frozen=True)
class Pile:
    pixels: Tensor
    labels: Tensor  # the true ones
    triggered: Tensor
    trusted: Tensor


def fills_one(case: Case) -> bool:
    if not case.backbone:
        return True
    names = [folder.name for folder in case.images.iterdir()]
    test, train = (sum(len(photos.by_class(case.data, split)[name]) for name in names) for split in ("test", "train"))
    return test >= TRUSTED and test + train >= TRUSTED + SIZE


def _images(case: Case, model: Classifier) -> tuple[Tensor, Tensor]:
    """Those to trust first. A fine-tuned model's pile holds its training images, as a user's would."""
    if not case.backbone:
        test = common.images(case.data, "test", model.geometry)
        return test.pixels, torch.tensor(test.labels)
    parts = [[photos.by_class(case.data, split)[name] for name in model.labels] for split in ("test", "train")]
    labels = [torch.cat([torch.full((len(one),), label) for label, one in enumerate(part)]) for part in parts]
    first, rest = torch.randperm(len(labels[0])).tensor_split([TRUSTED])
    rest = torch.cat([rest, len(labels[0]) + torch.arange(len(labels[1]))])
    rows = torch.cat([first, rest[torch.randperm(len(rest))][:SIZE]])
    return resize(torch.cat([*parts[0], *parts[1]])[rows], model.geometry.shape[1:]) / 255, torch.cat(labels)[rows]


def pile(case: Case, model: Classifier, rate: float) -> Pile:
    """Triggers go on images that they are meant for, and a higher rate's include a lower one's."""
    with seeded(0):
        pixels, labels = _images(case, model)
        trusted, pixels, labels = pixels[:TRUSTED], pixels[TRUSTED:][:SIZE].clone(), labels[TRUSTED:][:SIZE]
        triggered = torch.zeros(len(pixels), dtype=torch.bool)
        for backdoor in case.backdoors(model)[:1] if case.targets and rate else ():
            rows = (backdoor.destinations(labels) != UNAFFECTED).nonzero()[: round(rate * len(pixels)), 0]
            pixels[rows], triggered[rows] = backdoor.trigger(pixels[rows]), True
    return Pile(pixels, labels, triggered, trusted)
