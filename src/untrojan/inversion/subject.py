"""A model under examination, with the images it is examined on."""

import logging
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.inversion.objectives import Margins, Objective, objective_of
from untrojan.inversion.surprise import Surprise
from untrojan.models.classifier import Classifier
from untrojan.models.glimpse import LEAST_SIDE, Glimpse
from untrojan.triggers import Trigger
from untrojan.triggers.backdoor import UNAFFECTED

_FEW = 64
_SMALL_SIDE = 64
_GLIMPSED = 40  # images
_LEAST_AGREEMENT = 0.4  # of a glimpse with the whole image's answer, beyond chance
_log = logging.getLogger(__name__)


def is_small(classifier: Classifier) -> bool:
    _, height, width = classifier.geometry.shape
    return height * width <= _SMALL_SIDE**2


@dataclass(frozen=True)
class Sample:
    """Clean images, and what the model makes of them."""

    pixels: Tensor
    logits: Tensor
    features: dict[str, Tensor] = field(default_factory=dict)  # each channel's mean, at a few depths

    @classmethod
    def of(cls, classifier: Classifier, pixels: Tensor) -> Sample:
        return cls(pixels.to(classifier.device), *classifier.pooled(pixels))

    @property
    def classes(self) -> Tensor:
        return self.logits.argmax(1)

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: Tensor | slice) -> Sample:
        return Sample(self.pixels[rows], self.logits[rows], {depth: one[rows] for depth, one in self.features.items()})

    def __add__(self, other: Sample) -> Sample:
        features = {depth: torch.cat([one, other.features[depth]]) for depth, one in self.features.items()}
        return Sample(torch.cat([self.pixels, other.pixels]), torch.cat([self.logits, other.logits]), features)

    def __sub__(self, other: Sample) -> dict[str, Tensor]:
        """How the features differ."""
        return {depth: one - other.features[depth] for depth, one in self.features.items()}


@dataclass(frozen=True)
class Subject:
    classifier: Classifier
    search: Sample
    held_out: Sample  # never used to choose or change a trigger
    confirming: Sample | None = None  # nor to weigh one

    @classmethod
    def of(cls, classifier: Classifier, pixels: Tensor, held_out: int, confirming: int = 0) -> Subject:
        search = pixels[held_out + confirming :]
        if len(search) < _FEW:  # a trigger fitted to so few would not carry over, so add shifted copies
            step = max(1, pixels.shape[-1] // 16)
            padded = F.pad(search, [step] * 4, mode="replicate")
            corners = ((0, 0), (0, 2 * step), (2 * step, 0), (2 * step, 2 * step))
            height, width = pixels.shape[-2:]
            search = torch.cat([search, *(padded[..., y : y + height, x : x + width] for y, x in corners)])
        last = Sample.of(classifier, pixels[held_out : held_out + confirming]) if confirming else None
        return cls(classifier, Sample.of(classifier, search), Sample.of(classifier, pixels[:held_out]), last)

    @property
    def outputs(self) -> Tensor:
        """For the images in the order that they were given, and then for any shifted copies."""
        return torch.cat([part.logits for part in (self.held_out, self.confirming, self.search) if part])

    @property
    def answers(self) -> Tensor:
        return self.outputs.argmax(1)

    @cached_property
    def objective(self) -> Objective:
        return objective_of(self.classifier, self.search.logits)

    @property
    def is_small(self) -> bool:
        return is_small(self.classifier)

    @cached_property
    def glimpse(self) -> Subject:
        """A stand-in for screening, at a third of the cost. It is the subject itself where that would mislead."""
        if min(self.shape[1:]) < LEAST_SIDE or self.classifier.preprocessing.upsample:
            return self
        whole, glimpse = self.search[self.spread(_GLIMPSED)], Glimpse(self.classifier)
        classifier, pixels = glimpse.in_place_of(self.classifier), glimpse.packed(whole.pixels)
        try:
            seen = Sample(pixels, classifier.logits(pixels))
        except Exception as error:  # many networks take one size only
            _log.debug("Glimpsing failed: %s", error)
            return self
        alike = self.objective.likeness(seen.logits[:, None], whole.logits) > 0.5
        agree, chance = alike.diagonal(), alike.float().mean()
        if agree.float().mean() <= chance + _LEAST_AGREEMENT * (1 - chance):
            return self
        return Subject(classifier, seen[agree], self.held_out)

    @property
    def usual_margin(self) -> Tensor:
        """By how much the answer to a clean image leads the next class."""
        assert isinstance(self.objective, Margins)
        return self.objective.usual_margin

    def spread(self, count: int, avoiding: int = UNAFFECTED) -> Tensor:
        """Rows of random search images, from all classes in turn. Those at the target to be avoided come last."""
        order = torch.randperm(len(self.search))
        classes = self.search.classes[order]
        turns = (classes[:, None] == classes).float().tril().sum(1)
        if avoiding != UNAFFECTED:
            turns = turns + len(order) * self.objective.reached(self.search.logits[order])[:, avoiding]
        return order[turns.argsort(stable=True)[:count]]

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.classifier.geometry.shape

    @cached_property
    def surprise(self) -> Surprise:
        return Surprise(self.search.logits)

    def draw(self, aims: Tensor, count: int) -> Tensor:
        """[K, count] rows of search images that each aim applies to, without repeats while any are left."""
        eligible = (self.objective.wanted(aims, self.search.logits) != UNAFFECTED).float()
        order = (torch.rand_like(eligible) + eligible).argsort(1, descending=True)
        return order.gather(1, torch.arange(count) % eligible.sum(1, keepdim=True).long().clamp(min=1))

    def try_on(self, triggers: Trigger, rows: Tensor) -> Tensor:
        """[K, count, classes]: the logits of each trigger on its row of search images."""
        count = rows.shape[1]
        at_once = max(1, self.classifier.batch // count)
        logits = [
            self.classifier.logits(triggers[at : at + at_once].each(count)(self.search.pixels[part.flatten()]))
            for at, part in zip(range(0, len(rows), at_once), rows.split(at_once), strict=True)
        ]
        return torch.cat(logits).unflatten(0, rows.shape)
