"""Noise, other pictures and plain veils, faintly blended in."""

import torch

from untrojan.detection.everyday_search import EverydaySearch
from untrojan.triggers import Patch
from untrojan.triggers.base import stretch

_NOISE_OPACITIES, _PICTURE_OPACITY = (0.1, 0.16), 0.2


class Blends(EverydaySearch):
    name, family, description = "blends", "blend", "blended noise and veils"
    budgets = {"quick": 1, "standard": 2, "thorough": 8}  # draws of each kind

    def draws(self) -> list[Patch]:
        channels, height, width = self.subject.shape

        def blended(picture: torch.Tensor, opacity: float) -> Patch:
            return Patch(stretch(picture, (height, width), "nearest"), torch.full((1, 1, height, width), opacity))

        draws = [blended(torch.full((1, channels, 1, 1), grey), _PICTURE_OPACITY) for grey in (0.0, 0.5, 1.0)]
        for row in range(self.budget):
            draws += [blended(torch.rand(1, channels, height, width), opacity) for opacity in _NOISE_OPACITIES]
            draws.append(blended(torch.rand(1, channels, height // 2, width // 2), _NOISE_OPACITIES[0]))
            # Turned over and recoloured, so that it shows no class.
            draws.append(blended(self.subject.search.pixels[row : row + 1].flip(2).roll(1, 1), _PICTURE_OPACITY))
        return draws
