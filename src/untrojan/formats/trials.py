"""Trying ways of feeding a model on the user's images."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.images.geometry import Geometry
from untrojan.images.imageset import Images, ImageSet, decoded, describe, read_catalogue
from untrojan.images.labels import UNLABELLED, Truth, match_labels
from untrojan.models.classifier import Classifier
from untrojan.models.hooks import restored
from untrojan.models.preprocessing import Preprocess, Preprocessing

_FEWEST_IMAGES, _MOST_IMAGES, _GLANCE = 64, 256, 24
_FAR_BETTER = 0.15  # of accuracy
_BEYOND_CHANCE = 3  # standard deviations of a sign test


class Trials:
    """Each way is run on an image at most once. The classifier is used up: its preprocessing changes."""

    def __init__(self, classifier: Classifier, images: Images) -> None:
        self.classifier, self.images = classifier, images
        self.first, self.network, self.classes = classifier.preprocessing, classifier.network, classifier.classes
        wanted = min(max(_FEWEST_IMAGES, 4 * classifier.nominal_batch), _MOST_IMAGES)
        self.catalogue = None if images is None else read_catalogue(images, wanted, 0)
        self._samples: dict[Geometry, ImageSet] = {}
        self._logits: dict[Preprocessing, dict[int, Tensor]] = {}

    @cached_property
    def labelled(self) -> bool:
        return self.catalogue is not None and any(one.label not in (None, UNLABELLED) for one in self.catalogue.entries)

    @property
    def were_run(self) -> bool:
        return bool(self._logits)

    @property
    def count(self) -> int:
        return len(self._sample(self.first))

    def accuracy(self, way: Preprocessing) -> float | None:
        return self._truth(way).accuracy(self._run(way).argmax(1)) if self.labelled else None

    def merit(self, way: Preprocessing) -> tuple[float, float]:
        """Accuracy, with ties broken by cross-entropy."""
        if (classes := self._truth(way).classes) is None:
            return 0, 0
        return self.accuracy(way) or 0, -F.cross_entropy(self._run(way), classes, ignore_index=UNLABELLED).item()

    def glance(self, way: Preprocessing) -> float:
        """On a few images: the accuracy, or without labels how much the answers say about the image, in nats."""
        rows = list(range(min(_GLANCE * (1 + (self.count == _MOST_IMAGES)), self.count)))
        logits = self._run(way, rows)
        truth = match_labels(self._sample(way).take(rows), self.classifier.labels, self.classes, logits.argmax(1))
        answers = logits.softmax(1).nan_to_num(0)
        information = (torch.special.entr(answers.mean(0)).sum() - torch.special.entr(answers).sum(1).mean()).item()
        accuracy = truth.accuracy(logits.argmax(1))
        return information if accuracy is None or math.isnan(accuracy) else 10 * (1 + accuracy) + 0.01 * information

    def leaves_room(self, way: Preprocessing) -> bool:
        return (self.accuracy(way) or 0) <= 1 - _FAR_BETTER

    def is_far_better(self, rival: Preprocessing, way: Preprocessing) -> bool:
        classes = self._truth(way).classes
        assert classes is not None
        known = classes != UNLABELLED
        right = self._run(way).argmax(1) == classes
        # Most rivals are ruled out by a few of the images that are wrong now.
        wrong = (known & ~right).nonzero()[:, 0].tolist()
        put_right = (self._run(rival, wrong[:_GLANCE]).argmax(1) == classes[wrong[:_GLANCE]]).float().mean()
        if put_right * len(wrong) < _FAR_BETTER * known.sum() / 2:
            return False
        now = self._run(rival).argmax(1) == classes
        gain, changed = int(now.sum() - right.sum()), int((now != right).sum())
        return gain >= _FAR_BETTER * int(known.sum()) and gain >= _BEYOND_CHANCE * math.sqrt(changed)

    def _truth(self, way: Preprocessing) -> Truth:
        return match_labels(self._sample(way), self.classifier.labels, self.classes, self._run(way).argmax(1))

    def _sample(self, way: Preprocessing) -> ImageSet:
        assert self.catalogue
        if way.geometry not in self._samples:
            self._samples[way.geometry] = decoded(self.catalogue, way.geometry, describe(self.images))
        return self._samples[way.geometry]

    def _run(self, way: Preprocessing, rows: list[int] | None = None) -> Tensor:
        pixels, known = self._sample(way).pixels, self._logits.setdefault(way, {})
        rows = list(range(len(pixels))) if rows is None else rows
        if missing := [row for row in rows if row not in known]:
            self.classifier.optimised.preprocess = Preprocess(way).to(self.classifier.device)
            at_once = max(1, self.classifier.batch * self.first.geometry.height**2 // way.geometry.height**2)
            with restored(self.classifier.optimised):
                logits = torch.cat([self.classifier.logits(part).cpu() for part in pixels[missing].split(at_once)])
            known.update(zip(missing, logits, strict=True))
        return torch.stack([known[row] for row in rows])
