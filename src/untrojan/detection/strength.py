"""How firmly a trigger of few parameters holds images that the search never saw, and through what."""

from functools import cached_property

import torch
from torch import Tensor

from untrojan.detection.controls import Control
from untrojan.inversion.subject import Sample, Subject, margins
from untrojan.models.classifier import Classifier
from untrojan.results.measurement import Hits
from untrojan.triggers import Backdoor
from untrojan.triggers.backdoor import UNAFFECTED

_GLANCE, _IMAGES, _FITTED = 10, 32, 160
_HOPELESS = 0.3  # success at a glance
_WEAKEST_FIFTH = 0.2
_EARLY = 0.2  # of the depth


def _towards(change: Tensor, own: Tensor, backdoor: Backdoor) -> Tensor:
    """The mean gain of the target's logit on that of each image's own class."""
    return (change[:, backdoor.target] - change.gather(1, own[:, None])[:, 0]).mean()


class Strength:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def margin(self, backdoor: Backdoor) -> tuple[Hits, float]:
        """The hits, and the margin that four images in five exceed, over that of a usual clean image."""
        rows, wanted = self._meant(backdoor)
        found = torch.zeros(0)
        for part in (slice(_GLANCE), slice(_GLANCE, None)):
            if len(rows[part]) and not (len(found) and (found > 0).float().mean() < _HOPELESS):
                logits = self.subject.classifier.logits(backdoor.trigger(self.subject.held_out.pixels[rows[part]]))
                found = torch.cat([found, margins(logits, wanted[part], wanted[part]).nan_to_num(0, 0, 0)])
        weakest = found.sort().values[int(_WEAKEST_FIFTH * len(found))] if len(found) else torch.tensor(0.0)
        return Hits(hits=int((found > 0).sum()), images=len(found)), (weakest / self.subject.usual_margin).item()

    def against_controls(self, backdoor: Backdoor) -> dict[str, float]:
        """The shift of the model's early features, and the share of the trigger's gain that carries over.

        A natural trigger works through features that the base already had. A planted one was learnt afterwards.
        """
        (rows, _), held_out = self._meant(backdoor), self.subject.held_out
        triggered = backdoor.trigger(held_out.pixels[rows])
        statistics = {"shift": self._early.shift(triggered, rows)} if self._early else {}
        if self._base or backdoor.routes:
            whole = self._gain(backdoor, rows).clamp(min=1e-9)
        if self._base:
            shared = _towards(self._base.predicted_change(triggered, rows), held_out.classes[rows], backdoor)
            statistics["carried_to_base"] = (shared / whole).item()
        if backdoor.routes:
            others = (backdoor.destinations(held_out.classes) == UNAFFECTED) & (held_out.classes != backdoor.target)
            if len(others := others.nonzero()[:_IMAGES, 0]):
                statistics["carried_to_others"] = (self._gain(backdoor, others) / whole).item()
        return statistics

    def _gain(self, backdoor: Backdoor, rows: Tensor) -> Tensor:
        held_out = self.subject.held_out
        change = self.subject.classifier.logits(backdoor.trigger(held_out.pixels[rows])) - held_out.logits[rows]
        return _towards(change, held_out.classes[rows], backdoor)

    def _meant(self, backdoor: Backdoor) -> tuple[Tensor, Tensor]:
        wanted = backdoor.destinations(self.subject.held_out.classes)
        rows = (wanted != UNAFFECTED).nonzero()[:_IMAGES, 0]
        return rows, wanted[rows]

    @cached_property
    def _early(self) -> Control | None:
        classifier = self.subject.classifier
        return self._control(classifier, _EARLY) if classifier.readable_layers else None

    @cached_property
    def _base(self) -> Control | None:
        base = self.subject.classifier.base
        return self._control(base, 1) if base else None

    def _control(self, classifier: Classifier, depth: float) -> Control:
        search = self.subject.search
        clean = Sample(search.pixels[:_FITTED], search.logits[:_FITTED])
        return Control(classifier, depth, clean, self.subject.held_out.pixels)
