"""Fewer colour levels, rounded or dithered."""

import torch

from untrojan.detection.everyday_search import EverydaySearch
from untrojan.triggers import Quantise

_LEVELS = (
    (8, 0),
    (7, 0),
    (10, 0),
    (8, 1),
    (6, 0),
    (9, 0),
    (12, 0),
    (16, 0),
    (32, 0),
    (16, 1),
    (32, 1),
)  # and dithering


class Quantisation(EverydaySearch):
    name, family, description = "quantise", "quantise", "colour quantisation"
    budgets = {"quick": 6, "standard": 11, "thorough": 11}

    def draws(self) -> list[Quantise]:
        return [
            Quantise(torch.full((1,), float(levels)), torch.full((1,), float(dither)))
            for levels, dither in _LEVELS[: self.budget]
        ]
