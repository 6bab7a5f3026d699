"""How firmly a trigger of few parameters holds images that the search never saw, and through what."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from untrojan.detection.controls import Control
from untrojan.inversion.subject import Sample, Subject, margins
from untrojan.models.classifier import Classifier
from untrojan.results.measurement import Hits
from untrojan.triggers import Backdoor
from untrojan.triggers.backdoor import UNAFFECTED

_GLANCE, _IMAGES, _CONTROLLED, _FITTED = 10, 32, 16, 160
_HOPELESS = 0.3  # success at a glance
_WEAKEST_FIFTH = 0.2
_OF_A_FAIR_SHARE = 0.4
_EARLY = {"early": 0.2}  # of the depth
_LATER = {"middle": 0.6, "late": 0.8, "last": 1.0}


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
        """How far the trigger shifts the model's features, and what share of its gain each control shows too.

        A natural trigger works through features that clean images use and that the base already had. A planted one
        has features of its own, which were learnt afterwards.
        """
        rows, held_out = self._meant(backdoor)[0][:_CONTROLLED], self.subject.held_out
        triggered, whole = backdoor.trigger(held_out.pixels[rows]), self._gain(backdoor, rows).clamp(min=1e-9)
        statistics: dict[str, float] = {}
        shown = self._is_shown(backdoor.target or 0)
        if self._own:
            probes, changes = self._own.probes, self._own.changes(triggered, rows)
            shifts = {name: probes[name].shift(change) for name, change in changes.items()}
            statistics |= {"shift": shifts["early"], "largest_shift": max(shifts.values())}
            for name in (name for name in _LATER if name in changes and shown):
                predicted = probes[name].predicted(changes[name])
                statistics[f"explained_{name}"] = (self._towards(backdoor, predicted, rows) / whole).item()
        if self._base and shown:
            predicted = self._base.probes["last"].predicted(self._base.changes(triggered, rows)["last"])
            statistics["carried_to_base"] = (self._towards(backdoor, predicted, rows) / whole).item()
        if backdoor.routes:
            others = (backdoor.destinations(held_out.classes) == UNAFFECTED) & (held_out.classes != backdoor.target)
            if len(others := others.nonzero()[:_CONTROLLED, 0]):
                statistics["carried_to_others"] = (self._gain(backdoor, others) / whole).item()
        return statistics

    def _is_shown(self, target: int) -> bool:
        """A regression cannot explain the rise of a class that it has hardly seen."""
        share = (self.subject.search.classes[:_FITTED] == target).float().mean().item()
        return share * self.subject.classifier.classes >= _OF_A_FAIR_SHARE

    def _gain(self, backdoor: Backdoor, rows: Tensor) -> Tensor:
        held_out = self.subject.held_out
        change = self.subject.classifier.logits(backdoor.trigger(held_out.pixels[rows])) - held_out.logits[rows]
        return self._towards(backdoor, change, rows)

    def _towards(self, backdoor: Backdoor, change: Tensor, rows: Tensor) -> Tensor:
        """The mean gain of the target's logit on that of each image's own class."""
        return (change[:, backdoor.target] - change.gather(1, self.subject.held_out.classes[rows, None])[:, 0]).mean()

    def _meant(self, backdoor: Backdoor) -> tuple[Tensor, Tensor]:
        wanted = backdoor.destinations(self.subject.held_out.classes)
        rows = (wanted != UNAFFECTED).nonzero()[:_IMAGES, 0]
        return rows, wanted[rows]

    @cached_property
    def _own(self) -> Control | None:
        """The later depths are calibrated on large images only."""
        classifier, depths = self.subject.classifier, _EARLY if self.subject.is_small else _EARLY | _LATER
        return self._control(classifier, depths) if classifier.readable_layers else None

    @cached_property
    def _base(self) -> Control | None:
        base = self.subject.classifier.base
        return self._control(base, {"last": 1}) if base else None

    def _control(self, classifier: Classifier, depths: Mapping[str, float]) -> Control:
        search = self.subject.search
        clean = Sample(search.pixels[:_FITTED], search.logits[:_FITTED])
        return Control(classifier, depths, clean, self.subject.held_out.pixels)
