"""Another picture, faintly blended in.

A network learns such a trigger as a kind of ghost image, and answers to it shifted, flipped or recoloured. So a random
picture of the same scale and contrast wakes it, and a few small steps finish the job.
"""

import torch

from untrojan.detection.decision.follow_ups import When
from untrojan.detection.search import Search
from untrojan.inversion.collages import collage
from untrojan.inversion.halving import best_for, mean_progress
from untrojan.inversion.spaces import Repainting
from untrojan.results.measurement import Measurement
from untrojan.triggers import Backdoor, Patch

_OPACITY = 0.22
_FIRST_IMAGES, _FINALISTS, _FINAL_IMAGES = 3, 4, 6
_STEPS, _STEP_SIZE = 4, 0.15


class BlendedPictures(Search[tuple[int, int]]):
    name, description = "pictures", "blended photographs and drawings"
    budgets = {"standard": (48, 2), "thorough": (200, 4)}  # draws, and suspect classes
    needs_gradients = large_only = True
    when = When.NOTHING_FOUND
    share = 12

    def draws(self) -> list[Patch]:
        mask = torch.full((1, 1, *self.subject.shape[1:]), _OPACITY)
        return [Patch(collage(self.workspace.chance, self.subject.shape), mask) for _ in range(self.budget[0])]

    def run(self) -> list[Measurement]:
        subject, suspects, draws = self.subject, self.budget[1], self.draws()
        found = mean_progress(subject.glimpse, draws, subject.glimpse.spread(_FIRST_IMAGES))
        targets = self.workspace.aimed(found.amax(0)).topk(min(suspects, found.shape[1])).indices.tolist()
        finalists = {target: found[:, target].topk(_FINALISTS).indices.tolist() for target in targets}
        backdoors = [self._refined([draws[at] for at in rows], target) for target, rows in finalists.items()]
        return [self.with_strength(one, "picture", "blend") for one in backdoors]

    def _refined(self, finalists: list[Patch], target: int) -> Backdoor:
        leader = best_for(self.subject, finalists, target, [_FINAL_IMAGES])
        return self.climb(Repainting(), leader, [target], _STEPS, _STEP_SIZE)
