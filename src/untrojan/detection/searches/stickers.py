"""Random stickers in several places at once; then the best one in each place alone, and its colours refined."""

import torch

from untrojan.detection.everyday_search import PROMISING
from untrojan.detection.search import Search
from untrojan.inversion.halving import mean_progress
from untrojan.inversion.spaces import CellSpace
from untrojan.inversion.stickers import Sticker, other_places, random_sticker
from untrojan.results.measurement import Measurement
from untrojan.triggers import Backdoor

_CELLS, _STEPS = 5, 10
_GOOD_ENOUGH = 1.0  # progress at which a sticker needs no refining


class Stickers(Search[int]):
    name, description = "stickers", "stickers and logos"
    budgets = {"quick": 48, "standard": 120, "thorough": 500}  # draws
    share = 20

    def draws(self) -> list[Sticker]:
        subject, chance = self.subject, self.workspace.chance
        shares = (chance.uniform(5.5 if subject.is_small else 6.5, 10) for _ in range(self.budget))
        sides = (max(2, round(min(subject.shape[1:]) / share)) for share in shares)
        return [random_sticker(chance, subject.search.pixels, side, subject.is_small) for side in sides]

    def run(self) -> list[Measurement]:
        subject, size, draws = self.subject, self.subject.shape[1:], self.draws()
        kept, found = self.workspace.leaders(draws, always=True)
        leader, target = draws[kept[0]], int(found[0].argmax())
        singles = [leader.at(place) for place in (*leader.places, *other_places(subject.is_small))]
        alone = mean_progress(subject, singles, subject.spread(self.workspace.effort.glance, avoiding=target))
        single = self.workspace.best_sticker = singles[int(alone[:, target].argmax())]
        needs_steps = subject.is_small or alone[:, target].max().item() < _GOOD_ENOUGH
        backdoors = [Backdoor(leader.as_patch(size), target), self._refined(single, target, needs_steps)]
        # Another class may answer to another sticker, or to this one in another place.
        others = torch.cat([found, alone]).index_fill(1, torch.tensor([target]), 0)
        row, second = divmod(int(others.argmax()), others.shape[1])
        if others[row, second] > PROMISING:
            other = [*(draws[at] for at in kept), *singles][row]
            backdoors.append(Backdoor(other.as_patch(size), second))  # refining could bend the first trigger to it
        spread, single_one, *rest = (self.with_strength(one, "everyday", "patch") for one in backdoors)
        return [spread.with_statistics(margin_alone=single_one.statistics["margin"]), single_one, *rest]

    def _refined(self, sticker: Sticker, target: int, needs_steps: bool) -> Backdoor:
        size = self.subject.shape[1:]
        if not (needs_steps and self.workspace.conditions.gradients) or self.workspace.effort_name == "quick":
            return Backdoor(sticker.as_patch(size), target)
        cells = min(_CELLS, sticker.mask.shape[-1] // 2 + 1)
        return self.climb(
            CellSpace(sticker.cells(cells, size), cells**2), sticker.as_patch(size), [target], _STEPS, 0.6
        )
