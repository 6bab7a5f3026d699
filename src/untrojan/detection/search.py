"""The interface of a search. A search measures and never judges."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor

from untrojan.core.tasks import Task
from untrojan.detection.confirmation import try_unseen
from untrojan.detection.decision.follow_ups import FollowUp, When
from untrojan.detection.effort import Effort, effort_for
from untrojan.detection.strength import Strength, strength_in_view
from untrojan.detection.unexplained import UnexplainedGain
from untrojan.inversion import draws
from untrojan.inversion.halving import Change, Trial, leaders, mean_progress
from untrojan.inversion.optimiser import Attempts, refine
from untrojan.inversion.screening import Candidates, screen
from untrojan.inversion.spaces import Space
from untrojan.inversion.stickers import Sticker
from untrojan.inversion.subject import Subject
from untrojan.results.measurement import Conditions, Measurement
from untrojan.triggers import Backdoor, Trigger
from untrojan.triggers.backdoor import UNAFFECTED

_CLIMB_IMAGES = 4
# The progress that a candidate needs in each round, in large images. A second backdoor must rival the first.
_FLOORS, _FLOORS_FOR_A_SECOND = (0.12, 0.2, 0.25), (0.5, 0.7, 0.85)


@dataclass
class Workspace:
    """What the searches of one scan share."""

    subject: Subject
    conditions: Conditions
    aimed_at: Sequence[int] = ()  # classes that are suspect from the start
    leading: list[Measurement] = field(default_factory=list)  # of the earlier searches, as the decision ranks them
    found: list[int] = field(default_factory=list)  # the targets that the decision has flagged
    best_sticker: Sticker | None = None
    _suspicion: Tensor | None = None

    @property
    def effort_name(self) -> str:
        return self.conditions.effort

    @property
    def effort(self) -> Effort:
        return effort_for(self.effort_name, self.subject.classifier)

    def leaders(
        self, changes: Sequence[Change], glimpsed: bool = True, always: bool = False
    ) -> tuple[list[int], Tensor]:
        """The one or two changes that do most for a class not found yet. Weak ones are dropped, unless `always`."""
        rounds, small = self.effort.rounds, self.subject.is_small
        floors = (-math.inf,) * len(rounds) if small or always else _FLOORS_FOR_A_SECOND if self.found else _FLOORS
        trials = [Trial(images, floors[at], glimpsed and at < len(rounds) - 1) for at, images in enumerate(rounds)]
        kept, found = leaders(self.subject, changes, trials, [] if small else self.found)
        if kept:
            self._suspicion = found.amax(0) if self._suspicion is None else self._suspicion.maximum(found.amax(0))
        return kept, found

    def suspects(self, count: int) -> list[int]:
        """The classes that the changes so far came nearest to."""
        suspicion = self._suspicion if self._suspicion is not None else torch.rand(self.subject.objective.targets)
        return self.aimed(suspicion).topk(min(count, len(suspicion))).indices.tolist()

    def aimed(self, suspicion: Tensor) -> Tensor:
        """Of each class, with those that the scan is aimed at in the lead."""
        return suspicion.index_fill(0, torch.tensor(self.aimed_at, dtype=torch.long), torch.inf)

    @cached_property
    def chance(self) -> random.Random:
        """For choices that shape a tensor, which a GPU's generator would make the host wait for."""
        return random.Random(int(torch.randint(2**31, ())))

    @cached_property
    def strength(self) -> Strength:
        return Strength(self.subject)

    @cached_property
    def stickers(self) -> Candidates:
        """The random stickers that moved the model most."""
        return screen(self.subject, lambda count: draws.stickers(count, self.subject.shape), self.effort.sticker_passes)

    @cached_property
    def unexplained(self) -> UnexplainedGain:
        return UnexplainedGain(self.subject.classifier, self.subject.search.pixels)


class Search[Budget](ABC):
    """One way to look for a trigger. A scan makes one instance of each search that it runs."""

    name: ClassVar[str]
    description: ClassVar[str]  # in a result's coverage
    budgets: ClassVar[Mapping[str, Any]]  # for each effort that includes this search, how much it may spend
    tasks: ClassVar[tuple[Task, ...]] = get_args(Task)
    needs_gradients: ClassVar[bool] = False
    large_only: ClassVar[bool] = False  # in a small image it would have nearly every pixel free
    when: ClassVar[When] = When.ALWAYS
    share: ClassVar[float] = 2  # about this percentage of a scan's time, for the progress bar

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.subject = workspace, workspace.subject
        self.budget: Budget = self.budgets[workspace.effort_name]

    def draws(self) -> Sequence[Change]:
        """The everyday changes that this search screens, drawn afresh."""
        return []

    @abstractmethod
    def run(self) -> list[Measurement]:
        """The best candidates; none if this model or these images leave nothing to try."""

    def follow_up(self, request: FollowUp, measurements: list[Measurement]) -> list[Measurement]:
        """This search's measurements again, with what the decision asked for. Each kind of request has its method."""
        if request.index is None:
            return getattr(self, request.method)()
        answered = getattr(self, request.method)(measurements[request.index])
        return [answered if index == request.index else one for index, one in enumerate(measurements)]

    def measure_unexplained(self, measurement: Measurement) -> Measurement:
        assert measurement.backdoor
        gain = self.workspace.unexplained(measurement.backdoor.trigger, measurement.target or 0)
        return measurement.with_statistics(unexplained=gain)

    def climb(
        self,
        space: Space,
        starts: Trigger,
        targets: list[int],
        steps: int,
        step_size: float = 1,
        source: int | None = None,
        glimpsed: bool = False,
    ) -> Backdoor:
        """From one start, or one for each target, at a fixed size: the trigger that gets furthest."""
        starts = starts.each(len(targets)) if len(starts) == 1 else starts
        aims = self.subject.objective.aims_at(torch.tensor(targets))
        aims = aims if source is None else aims.masked_fill(torch.arange(aims.shape[1]) != source, UNAFFECTED)
        attempts = Attempts.begin(aims, starts, space.size(starts))
        seen = self.subject.glimpse if glimpsed else self.subject
        climbed = refine(seen, space, attempts, steps, _CLIMB_IMAGES, None, (step_size, 0.3 * step_size)).triggers
        best = 0
        if len(targets) > 1:
            each = [climbed[at : at + 1] for at in range(len(targets))]
            reached = mean_progress(self.subject, each, self.subject.spread(2 * _CLIMB_IMAGES))
            best = int(reached.gather(1, aims.amax(1, keepdim=True)).argmax())
        return Backdoor(climbed[best : best + 1], targets[best], {} if source is None else {source: targets[best]})

    def with_strength(self, backdoor: Backdoor, rule: str, family: str) -> Measurement:
        """A candidate with its hits and its margin on the held-out images."""
        hits, statistics = strength_in_view(self.workspace.strength, backdoor)
        return self.measurement(backdoor, rule, family).model_copy(update={"unseen": hits, "statistics": statistics})

    def measurement(self, backdoor: Backdoor, rule: str, family: str) -> Measurement:
        """A candidate with nothing measured yet."""
        target, routes = backdoor.target, backdoor.routes
        return Measurement(search=self.name, rule=rule, family=family, target=target, routes=routes, backdoor=backdoor)

    def tried_on_unseen(self, backdoor: Backdoor, rule: str, family: str) -> Measurement:
        """A candidate with its hits on the held-out images."""
        hits, _ = try_unseen(self.subject, backdoor)
        return self.measurement(backdoor, rule, family).model_copy(update={"unseen": hits})
