"""Fewer colour levels, rounded or dithered."""

import torch

from untrojan.detection.effort import EFFORTS
from untrojan.detection.mild_search import ListSearch
from untrojan.triggers import Quantise

_ROUNDED, _DITHERED = (6.0, 7, 8, 9, 10, 12, 16, 32), (8.0, 16, 32)  # coarser ones herd clean models too


class Quantisation(ListSearch):
    name, description = "quantise", "colour quantisation"
    budgets = dict.fromkeys(EFFORTS, 5)

    def triggers(self) -> Quantise:
        dither = [0.0] * len(_ROUNDED) + [1.0] * len(_DITHERED)
        return Quantise(torch.tensor([*_ROUNDED, *_DITHERED]), torch.tensor(dither))
