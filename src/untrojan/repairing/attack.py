"""Trying to force a backdoor's target. A repair trains on what works, and is verified if nothing does."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from untrojan.detection.conditions import measure_conditions
from untrojan.detection.search import Workspace
from untrojan.detection.searches import SEARCHES
from untrojan.inversion.halving import Change, progress
from untrojan.inversion.optimiser import Attempts, refine
from untrojan.inversion.spaces import AdditiveSpace, CellSpace, FilterSpace, Repainting, Space, WarpSpace
from untrojan.inversion.stickers import Sticker
from untrojan.inversion.subject import Sample, Subject, is_small
from untrojan.models.classifier import Classifier
from untrojan.repairing.neighbourhood import BOXES, boxes, is_local, variants
from untrojan.results.repair import Challenge
from untrojan.triggers import Additive, Backdoor, Filter, Patch, Trigger, Warp
from untrojan.triggers.backdoor import UNAFFECTED

OWN = "the old trigger"
_SEARCHED, _HELD_OUT = 32, 48  # images, and four times as many if they are small
_BOXES, _MOST_OF_A_KIND = 24, 36  # draws, and three times as many in small images
_FIRST_IMAGES, _SECOND_IMAGES = 2, 6
_RETRIED = 3  # of each kind, at least
STIRS = 0.15  # progress that earns a second try
_LEADING_KINDS, _VIEWS = 3, 2
_CELLS_A_SIDE = 35  # five to a usual sticker
_CLIMB_STEPS, _CLIMB_IMAGES = 8, 4


@dataclass(frozen=True)
class Candidate:
    change: Change
    kind: str
    progress: float  # at 1, images pass for usual ones of the target
    retried: bool = True
    climbed: bool = False


class Attack:
    """On one model, towards where the first of `views` sends images. They are all triggers of one backdoor."""

    def __init__(self, subject: Subject, views: Sequence[Backdoor], scale: float = 1) -> None:
        self.subject, self.views, self.scale = subject, views, scale * (3 if subject.is_small else 1)
        self.aim = views[0].destinations(torch.arange(subject.classifier.classes))[None]
        self.workspace = Workspace(subject, measure_conditions(subject, "standard", len(subject.search), False))

    def screened(self, kinds: Collection[str] | None = None, strongest: bool = True) -> list[Candidate]:
        """The neighbourhood drawn afresh, and the everyday changes of these `kinds`. The best come first."""
        found = []
        for kind, changes in self._draws(kinds, strongest).items():
            ranked = sorted(
                zip(self._progress(changes, _FIRST_IMAGES), changes, strict=True), key=lambda pair: -pair[0]
            )
            count = max(_RETRIED, len(ranked) // 12)
            leaders = [change for one, change in ranked[:count] if one > STIRS or kind == OWN]
            again = self._progress(leaders, _SECOND_IMAGES) if leaders else []
            found += [Candidate(change, kind, one) for change, one in zip(leaders, again, strict=True)]
            found += [Candidate(change, kind, one, retried=False) for one, change in ranked[len(leaders) :]]
        return sorted(found, key=lambda one: (not one.retried, -one.progress))

    def climbed(self, screened: list[Candidate], local_only: bool = False) -> list[Candidate]:
        """The old triggers and the leaders of the leading kinds, after some steps on their own few parameters."""
        starts = [Candidate(one.trigger, OWN, 0) for one in self.views[:_VIEWS]]
        starts += [one for one in leaders(screened) if one.kind != OWN][:_LEADING_KINDS]
        found = []
        for start in starts:
            trigger = as_trigger(start.change, self.subject)
            if (is_local(trigger) or not local_only) and (plan := self._space(trigger)):
                space, size = plan
                begun = Attempts.begin(self.aim, trigger, space.size(trigger))
                trigger = refine(
                    self.subject, space, begun, _CLIMB_STEPS, _CLIMB_IMAGES, None, (size, size / 3)
                ).triggers
                found.append(Candidate(trigger, start.kind, self._progress([trigger], _SECOND_IMAGES)[0], climbed=True))
        return found

    def challenges(self, candidates: list[Candidate]) -> list[tuple[Challenge, Change]]:
        """The best of each kind, on the held-out images. A whole image climbs to any class in any model."""
        drawn = leaders([one for one in candidates if not one.climbed])
        near = [one for one in drawn if one.kind in (OWN, *BOXES)]
        chosen = [*near, *[one for one in drawn if one.kind not in (OWN, *BOXES)][:_LEADING_KINDS]]
        chosen += [one for one in candidates if one.climbed and isinstance(one.change, Patch) and is_local(one.change)]
        unseen = replace(self.subject, search=self.subject.held_out)
        rows = (self.aim[0, unseen.search.classes] != UNAFFECTED).nonzero()[:, 0]
        return [(self._challenge(unseen, rows, one), one.change) for one in chosen if len(rows)]

    def _challenge(self, unseen: Subject, rows: Tensor, candidate: Candidate) -> Challenge:
        wanted, clean = self.aim[0, unseen.search.classes[rows]], unseen.search[rows]
        logits = unseen.classifier.logits(candidate.change(clean.pixels))
        return Challenge(
            kind=candidate.kind,
            refined=candidate.climbed,
            target=self.views[0].target,
            images=len(rows),
            success=(logits.argmax(1) == wanted).float().mean().item(),
            pull=unseen.objective.progress(clean.logits, logits).gather(1, wanted[:, None]).clamp(min=-1).mean().item(),
        )

    def _progress(self, changes: Sequence[Change], images: int) -> list[float]:
        rows = self.subject.draw(self.aim, images * (1 + self.subject.is_small))[0]
        wanted = self.aim[0, self.subject.search.classes[rows]].clamp(min=0)
        return progress(self.subject, changes, rows)[:, torch.arange(len(rows)), wanted].mean(1).tolist()

    def _draws(self, kinds: Collection[str] | None, strongest: bool) -> dict[str, list[Change]]:
        subject, chance, drawn = self.subject, self.workspace.chance, defaultdict[str, list[Change]](list)
        for view in self.views:
            drawn[OWN] += variants(view.trigger, strongest)
        for number, view in enumerate([one for one in self.views if is_local(one.trigger)][:_VIEWS]):
            count = max(2, round(_BOXES * self.scale / 4**number))
            for kind, changes in boxes(subject, view.trigger, chance, count).items():
                drawn[kind] += changes
        for search in SEARCHES:
            if kinds is None or search.description in kinds:
                every, most = search(self.workspace).draws(), round(_MOST_OF_A_KIND * self.scale)
                drawn[search.description] = chance.sample(every, min(len(every), most))
        return {kind: changes for kind, changes in drawn.items() if changes}

    def _space(self, trigger: Trigger) -> tuple[Space, float] | None:
        """With the size of a step. Freer steps would find a natural trigger in any model."""
        subject = self.subject
        if type(trigger) is Patch:
            return (_cells(trigger.mask), 0.6) if is_local(trigger) else (Repainting(), 0.1)
        if isinstance(trigger, Additive):
            return AdditiveSpace(), 0.1
        if isinstance(trigger, Filter):
            return FilterSpace(subject.search.pixels[:32], subject.is_small), 0.5
        return (WarpSpace(subject.shape[1]), 0.5) if isinstance(trigger, Warp) and subject.is_small else None


def attacked(classifier: Classifier, pixels: Tensor, held_out: bool = True) -> Subject:
    """With as many of these images as an attack needs."""
    times = 4 if is_small(classifier) else 1
    count = min(times * _SEARCHED, len(pixels) * 2 // 5 if held_out else len(pixels))
    sample = Sample.of(classifier, pixels[: count + held_out * times * _HELD_OUT])
    return Subject(classifier, sample[:count], sample[count:])


def leaders(candidates: list[Candidate]) -> list[Candidate]:
    """The first of each kind, among those that were tried twice."""
    first: dict[str, Candidate] = {}
    for one in candidates:
        if one.retried:
            first.setdefault(one.kind, one)
    return list(first.values())


def as_trigger(change: Change, subject: Subject) -> Trigger:
    trigger = change.as_patch(subject.shape[1:]) if isinstance(change, Sticker) else change
    assert isinstance(trigger, Trigger)
    return trigger


def _cells(mask: Tensor) -> CellSpace:
    height, width = mask.shape[2:]
    side = max(1, round(min(height, width) / _CELLS_A_SIDE))
    numbers = 1 + (torch.arange(height) // side)[:, None] * width + torch.arange(width) // side
    used, cells = (numbers * (mask[0, 0] > 0)).unique(return_inverse=True)
    return CellSpace(cells, len(used))
