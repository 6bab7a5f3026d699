"""The image turned by a usual angle."""

import torch

from untrojan.detection.mild_search import ListSearch
from untrojan.triggers import Warp
from untrojan.triggers.warp import rotation

_DEGREES = (-45.0, -30, -15, 15, 30, 45, 90, 180, 270)


class Rotations(ListSearch):
    name, description = "rotation", "rotations"
    budgets = {"standard": 6, "thorough": 6}

    def triggers(self) -> Warp:
        return rotation(torch.tensor(_DEGREES), *self.subject.shape[1:])
