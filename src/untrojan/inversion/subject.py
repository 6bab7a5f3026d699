"""A model under examination, with the images it is examined on."""

import logging
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.inversion.surprise import Surprise
from untrojan.models.classifier import Classifier
from untrojan.models.glimpse import LEAST_SIDE, Glimpse
from untrojan.triggers import Trigger
from untrojan.triggers.backdoor import UNAFFECTED

_FEW = 64
_SMALL_SIDE = 64
AWAY = -2  # as a destination: any class but the image's own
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
    def answers(self) -> Tensor:
        """To the images in the order that they were given, and then to any shifted copies."""
        return torch.cat([part.classes for part in (self.held_out, self.confirming, self.search) if part])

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
        agree = seen.classes == whole.classes
        chance = (seen.classes[:, None] == whole.classes).float().mean()
        if agree.float().mean() <= chance + _LEAST_AGREEMENT * (1 - chance):
            return self
        return Subject(classifier, seen[agree], self.held_out)

    @cached_property
    def usual_margin(self) -> Tensor:
        """By how much the answer to a clean image leads the next class."""
        own = self.search.classes
        return margins(self.search.logits, own, own).median().clamp(min=1e-9)

    def spread(self, count: int, avoiding: int = UNAFFECTED) -> Tensor:
        """Rows of random search images, from all classes in turn."""
        order = torch.randperm(len(self.search))
        classes = self.search.classes[order]
        turns = (classes[:, None] == classes).float().tril().sum(1) + len(order) * (classes == avoiding)
        return order[turns.argsort(stable=True)[:count]]

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.classifier.geometry.shape

    @cached_property
    def surprise(self) -> Surprise:
        return Surprise(self.search.logits)

    def aims_at(self, targets: Tensor) -> Tensor:
        """[K, classes]: for each target, the destination of every source class."""
        aims = targets[:, None].repeat(1, self.classifier.classes)
        return aims.masked_fill(aims == torch.arange(self.classifier.classes), UNAFFECTED)

    def draw(self, aims: Tensor, count: int) -> Tensor:
        """[K, count] rows of search images that each aim applies to, without repeats while any are left."""
        eligible = (aims[:, self.search.classes] != UNAFFECTED).float()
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


def margins(logits: Tensor, own: Tensor, wanted: Tensor) -> Tensor:
    """By how much each image has reached its destination; negative where it has not."""
    away = wanted == AWAY
    index = wanted.where(~away, own).clamp(min=0)[..., None]
    margin = logits.gather(-1, index)[..., 0] - logits.scatter(-1, index, -torch.inf).amax(-1)
    return margin.where(~away, -margin)


def all_log_odds(logits: Tensor) -> Tensor:
    """Of every class. Unlike its probability, they do not saturate on confident images."""
    total, top = logits.logsumexp(-1, keepdim=True), logits.argmax(-1, keepdim=True)
    rest = total + torch.log1p(-(logits - total).exp().clamp(max=0.6))  # exact for all but the top class
    return logits - rest.scatter(-1, top, logits.scatter(-1, top, -torch.inf).logsumexp(-1, keepdim=True))


def log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    """Of each image's class."""
    return all_log_odds(logits).gather(1, classes[:, None])[:, 0]
