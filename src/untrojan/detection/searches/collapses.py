"""The leading trigger, and fresh ones, with every pixel free to pull the embeddings further together."""

import torch

from untrojan.detection.decision.follow_ups import When
from untrojan.detection.search import Search
from untrojan.inversion.families import PATCHES
from untrojan.inversion.spaces import Repainting
from untrojan.results.measurement import Measurement
from untrojan.triggers import Patch

_OPACITY = 0.1
_AREA, _AREA_IF_SMALL = 0.02, 0.05


class Collapses(Search[int]):
    name, description = "collapses", "patches and faint blends of any shape"
    budgets = {"standard": 14, "thorough": 40}  # steps
    tasks = ("embedding",)
    needs_gradients = True
    when = When.NOTHING_FOUND
    share = 25

    def run(self) -> list[Measurement]:
        subject, like = self.subject, self.subject.search.pixels[:1]
        assert self.workspace.best_sticker
        area = torch.full((1,), _AREA_IF_SMALL if subject.is_small else _AREA)
        sticker = PATCHES.space.sized(self.workspace.best_sticker.as_patch(subject.shape[1:]), area)
        noise = Patch(torch.rand_like(like), torch.full_like(like[:, :1], _OPACITY))
        return [
            self.with_strength(self.climb(PATCHES.space, sticker, [0], self.budget, 0.7), "free-form", "patch"),
            self.with_strength(self.climb(Repainting(), noise, [0], self.budget, 0.4), "free-form", "blend"),
        ]
