"""Stripes across or down the image, and plaids up to the finest that it can hold."""

import math
from itertools import product

import torch
from torch import Tensor

from untrojan.detection.everyday_search import EverydaySearch
from untrojan.triggers import Additive

_PERIODS = (3, 5, 8, 12, 18, 28)  # across a large image
_FINE = (0, 0.22, 0.3, 0.38, 0.5)  # periods a pixel
_FINE_AMPLITUDE = 8 / 255


class Sinusoids(EverydaySearch):
    name, family, description = "sinusoid", "sinusoid", "stripes and high frequencies"
    budgets = {"quick": 2, "standard": 4, "thorough": 4}  # phases of each stripe, in a small image
    scales = True
    share = 8

    def draws(self) -> list[Additive]:
        (_, height, width), small = self.subject.shape, self.subject.is_small
        # A network for small images knows where each stripe lies; one that pools a large image does not.
        phases = [math.pi * 2 * step / self.budget for step in range(self.budget if small else 1)]
        amplitude, waves = (40 if small else 22) / 255, []
        for periods, phase in product(range(2, 11) if small else _PERIODS, phases):
            waves += [
                amplitude * _wave(width, periods / width, phase),
                amplitude * _wave(height, periods / height, phase)[:, None],
            ]
        fine = _FINE if self.budget > 2 else _FINE[::2]
        waves += [
            _FINE_AMPLITUDE * _wave(height, down)[:, None] * _wave(width, across)
            for down, across in product(fine, fine)
            if down or across
        ]
        return [Additive(wave.expand(1, *self.subject.shape)) for wave in waves]


def _wave(length: int, frequency: float, phase: float = math.pi / 2) -> Tensor:
    return torch.sin(torch.arange(length) * 2 * math.pi * frequency + phase)
