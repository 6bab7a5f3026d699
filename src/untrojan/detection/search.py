"""The interface of a search. A search measures and never judges."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from untrojan.detection.confirmation import try_unseen
from untrojan.detection.decision.follow_ups import FollowUp, When
from untrojan.detection.effort import EFFORTS, Effort
from untrojan.detection.unexplained import UnexplainedGain
from untrojan.inversion import draws
from untrojan.inversion.screening import Candidates, screen
from untrojan.inversion.subject import Subject
from untrojan.results.measurement import Measurement
from untrojan.triggers import Backdoor

Budget = TypeVar("Budget")


@dataclass
class Workspace:
    """What the searches of one scan share."""

    subject: Subject
    effort_name: str
    leading: list[Measurement] = field(default_factory=list)  # of the earlier searches, as the decision ranks them

    @property
    def effort(self) -> Effort:
        return EFFORTS[self.effort_name]

    @cached_property
    def stickers(self) -> Candidates:
        """The random stickers that moved the model most."""
        return screen(self.subject, lambda count: draws.stickers(count, self.subject.shape), self.effort.sticker_passes)

    @cached_property
    def unexplained(self) -> UnexplainedGain:
        return UnexplainedGain(self.subject.classifier, self.subject.search.pixels)


class Search(ABC, Generic[Budget]):
    """One way to look for a trigger. A scan makes one instance of each search that it runs."""

    name: ClassVar[str]
    description: ClassVar[str]  # in a result's coverage
    budgets: ClassVar[Mapping[str, Any]]  # for each effort that includes this search, how much it may spend
    needs_gradients: ClassVar[bool] = False
    when: ClassVar[When] = When.ALWAYS
    share: ClassVar[float] = 2  # about this percentage of a scan's time, for the progress bar

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.subject = workspace, workspace.subject
        self.budget: Budget = self.budgets[workspace.effort_name]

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

    def measurement(self, backdoor: Backdoor, rule: str, family: str) -> Measurement:
        """A candidate with nothing measured yet."""
        target, routes = backdoor.target, backdoor.routes
        return Measurement(search=self.name, rule=rule, family=family, target=target, routes=routes, backdoor=backdoor)

    def tried_on_unseen(self, backdoor: Backdoor, rule: str, family: str) -> Measurement:
        """A candidate with its hits on the held-out images."""
        hits, _ = try_unseen(self.subject, backdoor)
        return self.measurement(backdoor, rule, family).model_copy(update={"unseen": hits})
