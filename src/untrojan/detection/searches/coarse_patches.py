"""A patch of a few coloured cells, climbed for each suspect class on all corners, and then in its best place alone."""

import torch

from untrojan.detection.decision.follow_ups import When
from untrojan.detection.search import Search
from untrojan.inversion.halving import best_for
from untrojan.inversion.spaces import CellSpace
from untrojan.inversion.stickers import CORNERS, Sticker, other_places, square
from untrojan.results.measurement import Measurement
from untrojan.triggers import Backdoor, Patch

_CELLS, _OF_THE_SIDE = 6, 1 / 7
_MORE_IF_SMALL = 5  # suspects, since each costs so little


class CoarsePatches(Search[tuple[int, int]]):
    name, description = "coarse-patches", "patches of a few colours"
    budgets = {"standard": (3, 12), "thorough": (8, 12)}  # suspect classes, and steps
    needs_gradients = True
    when = When.NOTHING_FOUND
    share = 20

    def run(self) -> list[Measurement]:
        subject, size, (suspects, steps) = self.subject, self.subject.shape[1:], self.budget
        targets = self.workspace.suspects(suspects + _MORE_IF_SMALL * subject.is_small)
        side = max(2, round(min(size) * _OF_THE_SIDE))
        cells = min(_CELLS, side)
        starts = [square(torch.rand(1, subject.shape[0], cells, cells), side, CORNERS) for _ in targets]
        space = CellSpace(starts[0].cells(cells, size), cells**2)
        patches = Patch.stack([one.as_patch(size) for one in starts])
        everywhere = self.climb(space, patches, targets, steps, glimpsed=True)
        assert isinstance(everywhere.trigger, Patch) and everywhere.target is not None
        sticker = Sticker(everywhere.trigger.pattern[..., :side, :side], starts[0].mask, CORNERS)
        places = dict.fromkeys(
            [*CORNERS, *other_places(subject.is_small), *(self.workspace.best_sticker or sticker).places]
        )
        singles = [sticker.at(place) for place in places]
        single = best_for(subject, singles, everywhere.target, [self.workspace.effort.glance])
        space = CellSpace(single.cells(cells, size), cells**2)
        backdoors: list[Backdoor] = [
            everywhere,
            self.climb(space, single.as_patch(size), [everywhere.target], steps, 0.7),
        ]
        return [self.with_strength(one, "drastic", "patch") for one in backdoors]
