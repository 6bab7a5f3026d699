"""The base of searches that find each suspect class's smallest trigger, so that the sizes can be compared."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.detection.decision.follow_ups import When
from untrojan.detection.search import Search
from untrojan.inversion.families import Family
from untrojan.inversion.halving import Round, successive_halving
from untrojan.inversion.optimiser import Attempts, refine
from untrojan.results.measurement import Measurement
from untrojan.triggers import Backdoor


class SizeSearch(Search[tuple[Round, Round]]):
    family: ClassVar[Family]
    rule: ClassVar[str]
    when = When.MANY_RIVALS
    tasks = ("classification",)
    needs_gradients = True

    @abstractmethod
    def starts(self) -> Attempts:
        """The first round's candidates, the prime suspect first."""

    def run(self) -> list[Measurement]:
        starts = self.starts()
        self.finalists, self.repeats = successive_halving(self.subject, self.family, starts, *self.budget), 0
        return self._measurements()

    def repeat(self) -> list[Measurement]:
        """Longer and steadier, so that no trigger looks large only because its search had not settled."""
        last, family = self.budget[1], self.family
        again = refine(
            self.subject, family.space, self.finalists, last.steps, last.images + 2, family.bounds, (0.7, 0.2)
        )
        self.finalists, self.repeats = again.smallest(len(again.size)), self.repeats + 1
        return self._measurements()

    def enlarge(self, measurement: Measurement) -> Measurement:
        """The smallest trigger works four times in five; this one works nearly always."""
        rank = int(measurement.statistics["rank"])
        chosen = self.finalists[rank : rank + 1]
        larger = Attempts.begin(chosen.aims, chosen.triggers, min(1.5 * chosen.size.item(), self.family.bounds[1]))
        larger = refine(self.subject, self.family.space, larger, 10, 4, None, (0.5, 0.2))
        return measurement.with_statistics(enlarged=1).model_copy(update={"backdoor": _backdoor(larger)})

    def statistics(self, target: int) -> dict[str, float]:
        """Further figures about a finalist's class."""
        return {}

    def _measurements(self) -> list[Measurement]:
        finalists, triggers = self.finalists, self.finalists.triggers
        sizes = list(zip(finalists.aims.amax(1).tolist(), (finalists.size * self.family.scale).tolist(), strict=True))
        first, second = getattr(triggers, str(triggers.strength_field))[:2].flatten(1)
        overlap = F.cosine_similarity(first, second, 0).abs().item()
        return [
            self.measurement(_backdoor(finalists[rank : rank + 1]), self.rule, self.family.name)
            .model_copy(update={"sizes": [sizes[rank], *sizes[:rank], *sizes[rank + 1 :]], "unit": self.family.unit})
            .with_statistics(rank=rank, repeats=self.repeats, overlap=overlap, **self.statistics(sizes[rank][0]))
            for rank in range(2)
        ]


def _backdoor(attempt: Attempts) -> Backdoor:
    return Backdoor(attempt.triggers, int(attempt.aims.max()))


def shortlist(suspicions: list[Tensor], rises: Tensor, count: int) -> Tensor:
    """The leading suspects; then, as their rivals, the classes that rise most easily, and one drawn at random."""
    places = torch.stack([one.argsort(descending=True).argsort() for one in suspicions]).amin(0)
    chosen = dict.fromkeys(places.argsort(stable=True)[: count * 3 // 5].tolist())
    for ranked, upto in ((rises.argsort(descending=True), count - 1), (torch.randperm(len(rises)), count)):
        chosen |= dict.fromkeys([at for at in ranked[: 2 * count].tolist() if at not in chosen][: upto - len(chosen)])
    return torch.tensor(list(chosen))
