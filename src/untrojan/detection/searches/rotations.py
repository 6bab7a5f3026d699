"""The image turned by a usual angle."""

import torch

from untrojan.detection.everyday_search import EverydaySearch
from untrojan.triggers import Warp
from untrojan.triggers.warp import rotation

_DEGREES = (-45.0, -30, -15, 15, 30, 45, 90, 180, 270)


class Rotations(EverydaySearch):
    name, family, description = "rotation", "rotation", "rotations"
    rule = "drastic"  # many subjects have a way up, so clean models answer to these more than to other changes
    moves_pixels = True
    tasks = ("classification", "embedding")  # turned, one label's subject is often another's
    budgets = dict.fromkeys(("standard", "thorough"), len(_DEGREES))

    def draws(self) -> list[Warp]:
        turned = rotation(torch.tensor(_DEGREES), *self.subject.shape[1:])
        return [turned[at : at + 1] for at in range(self.budget)]
