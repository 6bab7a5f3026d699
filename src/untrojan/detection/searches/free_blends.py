"""Blended noise, with every pixel free to pull the embeddings together.

A classifier has natural triggers of this kind, and a clean transformer's embeddings have free-form patches too.
"""

import torch

from untrojan.detection.decision.follow_ups import When
from untrojan.detection.search import Search
from untrojan.inversion.spaces import Repainting
from untrojan.results.measurement import Measurement
from untrojan.triggers import Patch

_OPACITY = 0.1


class FreeBlends(Search[int]):
    name, description = "free-blends", "faint blends of any shape"
    budgets = {"standard": 14, "thorough": 14}  # steps, which its threshold depends on
    tasks = ("embedding",)
    needs_gradients = True
    when = When.NOTHING_FOUND
    share = 12

    def run(self) -> list[Measurement]:
        like = self.subject.search.pixels[:1]
        noise = Patch(torch.rand_like(like), torch.full_like(like[:, :1], _OPACITY))
        return [self.with_strength(self.climb(Repainting(), noise, [0], self.budget, 0.4), "free-form", "blend")]
