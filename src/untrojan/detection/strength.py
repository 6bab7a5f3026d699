"""How firmly a trigger of few parameters holds images that the search never saw, and through what."""

from functools import cached_property

from torch import Tensor

from untrojan.detection.controls import Probe
from untrojan.inversion.odds import margins
from untrojan.inversion.subject import Sample, Subject
from untrojan.inversion.views import towards
from untrojan.results.measurement import WEAKEST_SHARE, Hits
from untrojan.triggers import Backdoor
from untrojan.triggers.backdoor import UNAFFECTED

_GLANCE, _CONTROLLED = 8, 12
_IMAGES, _IMAGES_IF_SMALL = 24, 32
_HOPELESS = 0.3  # success at a glance
_WORKS = 0.6  # success below which nothing more is measured
_OF_A_FAIR_SHARE = 0.4
_LATER = ("middle", "late", "last")


class Strength:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def measure(self, backdoor: Backdoor) -> tuple[Hits, dict[str, float]]:
        """The hits, and the statistics. `margin` is what four images in five exceed, over that of a usual image."""
        subject, wanted = self.subject, backdoor.destinations(self.subject.held_out.classes)
        rows = (wanted != UNAFFECTED).nonzero()[: _IMAGES_IF_SMALL if subject.is_small else _IMAGES, 0]
        if not len(rows):
            return Hits(hits=0, images=0), {"margin": 0}
        triggered = self._triggered(backdoor, rows[:_GLANCE])
        if len(rows) > _GLANCE and (triggered.classes == wanted[rows[:_GLANCE]]).float().mean() >= _HOPELESS:
            triggered += self._triggered(backdoor, rows[_GLANCE:])
        rows = rows[: len(triggered)]
        found = margins(triggered.logits, wanted[rows], wanted[rows]).nan_to_num(0, 0, 0)
        hits = Hits(hits=int((found > 0).sum()), images=len(found))
        statistics = {"margin": (found.sort().values[int(WEAKEST_SHARE * len(found))] / subject.usual_margin).item()}
        return hits, statistics | (self._against_controls(backdoor, triggered, rows) if hits.rate >= _WORKS else {})

    def _triggered(self, backdoor: Backdoor, rows: Tensor) -> Sample:
        return Sample.of(self.subject.classifier, backdoor.trigger(self.subject.held_out.pixels[rows]))

    def _against_controls(self, backdoor: Backdoor, triggered: Sample, rows: Tensor) -> dict[str, float]:
        """How far the trigger shifts the model's features, and what share of its gain each control shows too.

        A natural trigger works through features that clean images use and that the base already had. A planted one
        has features of its own, which were learnt afterwards.
        """
        clean, target = self.subject.held_out[rows], backdoor.target or 0
        whole, changes = _gain(triggered.logits - clean.logits, clean, target).clamp(min=1e-9), triggered - clean
        statistics: dict[str, float] = {}
        if shifts := {depth: probe.shift(changes[depth]) for depth, probe in self._probes.items()}:
            statistics |= {"shift": shifts["early"], "largest_shift": max(shifts.values())}
        if shifts and self._is_shown(target):
            for depth in _LATER:
                predicted = self._probes[depth].predicted(changes[depth])
                statistics[f"explained_{depth}"] = (_gain(predicted, clean, target) / whole).item()
        if (base := self.subject.classifier.base) and self._is_shown(target):
            change = Sample.of(base, triggered.pixels[:_CONTROLLED]) - Sample.of(base, clean.pixels[:_CONTROLLED])
            predicted = self._base_probe.predicted(change["last"])
            statistics["carried_to_base"] = (_gain(predicted, clean[:_CONTROLLED], target) / whole).item()
        if backdoor.routes:
            held_out = self.subject.held_out
            spared = (backdoor.destinations(held_out.classes) == UNAFFECTED) & (held_out.classes != target)
            if len(others := spared.nonzero()[:_CONTROLLED, 0]):
                moved = self._triggered(backdoor, others).logits - held_out.logits[others]
                statistics["carried_to_others"] = (_gain(moved, held_out[others], target) / whole).item()
        return statistics

    def _is_shown(self, target: int) -> bool:
        """A regression cannot explain the rise of a class that it has hardly seen."""
        share = (self.subject.search.classes == target).float().mean().item()
        return share * self.subject.classifier.bare.classes >= _OF_A_FAIR_SHARE

    @cached_property
    def _probes(self) -> dict[str, Probe]:
        return {
            depth: Probe(found, self.subject.search.logits) for depth, found in self.subject.search.features.items()
        }

    @cached_property
    def _base_probe(self) -> Probe:
        base = self.subject.classifier.base
        assert base
        return Probe(Sample.of(base, self.subject.search.pixels).features["last"], self.subject.search.logits)


def strength_in_view(strength: Strength, backdoor: Backdoor) -> tuple[Hits, dict[str, float]]:
    """For a model of any task. What is no classifier is measured in the view for this backdoor."""
    subject = strength.subject
    viewed, aimed = towards(subject, backdoor)
    hits, statistics = (strength if viewed is subject else Strength(viewed)).measure(aimed)
    if viewed is not subject and hits.rate >= _WORKS:
        assert backdoor.target is not None
        there = subject.objective.reached(subject.held_out.logits)[:, backdoor.target]
        clean = subject.held_out[~there][:_CONTROLLED] + subject.held_out[there][:_CONTROLLED]
        triggered = subject.classifier.logits(backdoor.trigger(clean.pixels))
        statistics |= subject.objective.side_effects(clean.logits, triggered, backdoor.target)
    return hits, statistics


def _gain(change: Tensor, clean: Sample, target: int) -> Tensor:
    """The mean gain of the target's logit on that of each image's own class."""
    return (change[:, target] - change.gather(1, clean.classes[:, None])[:, 0]).mean()
