"""The bases of searches among changes so mild that they leave a clean model's answers alone."""

from abc import abstractmethod

from untrojan.detection.search import Search
from untrojan.inversion.optimiser import Attempts, refine
from untrojan.inversion.screening import most_successful, screen, tried
from untrojan.inversion.spaces import Space
from untrojan.results.measurement import Measurement
from untrojan.triggers import Backdoor, Trigger


class ListSearch(Search[int]):
    """Tries every trigger of a short list. The budget is the number of images for each."""

    @abstractmethod
    def triggers(self) -> Trigger: ...

    def run(self) -> list[Measurement]:
        triggers = self.triggers()
        gains = tried(self.subject, triggers, self.budget).gains[:, :-1].amax(1)
        best = most_successful(
            self.subject, triggers[gains.topk(4).indices], self.workspace.effort.held_out_images // 4
        )
        return [self.tried_on_unseen(best, self.name, self.name)]


class ClimbSearch(Search[tuple[int, int]]):
    """Screens random triggers of one size and refines the best. The budget is forward passes, and gradient steps."""

    size: float
    budgets = {"standard": (600, 18), "thorough": (1800, 40)}
    share = 8

    @abstractmethod
    def space(self) -> Space: ...

    @abstractmethod
    def draw(self, count: int) -> Trigger: ...

    def run(self) -> list[Measurement]:
        return [self.tried_on_unseen(self._climb(), self.name, self.name)]

    def _climb(self) -> Backdoor:
        subject, space, (passes, steps) = self.subject, self.space(), self.budget
        targets, starts = screen(subject, lambda count: space.sized(self.draw(count), self.size), passes).leading(3)
        if not subject.classifier.differentiable:
            return most_successful(subject, starts, 32)
        attempts = Attempts.begin(subject.aims_at(targets), starts, self.size)
        attempts = refine(subject, space, attempts, steps // 2, 6, None, (0.7, 0.5)).smallest(1)
        attempts = refine(subject, space, attempts, steps, 8, None, (0.5, 0.15))
        return Backdoor(attempts.triggers, int(attempts.aims.max()))
