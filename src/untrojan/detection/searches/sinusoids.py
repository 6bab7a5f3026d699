"""Stripes across or down the image."""

import math

import torch

from untrojan.detection.mild_search import ListSearch
from untrojan.triggers import Additive
from untrojan.triggers.additive import sinusoid

_AMPLITUDE = 40 / 255


class Sinusoids(ListSearch):
    name, description = "sinusoid", "sinusoids"
    budgets = {"quick": 1, "standard": 3, "thorough": 3}

    def triggers(self) -> Additive:
        periods, upright, phase = torch.cartesian_prod(torch.arange(2.0, 11), torch.arange(2.0), torch.arange(4.0)).T
        waves = sinusoid(periods * (1 - upright), periods * upright, phase * math.pi / 2, self.subject.shape)
        return waves.scaled(torch.tensor(_AMPLITUDE))
