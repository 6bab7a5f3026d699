"""Words written across the image."""

import string

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from untrojan.detection.everyday_search import EverydaySearch
from untrojan.triggers import Patch

_COLOURS = [(1, 1, 1)] * 4 + [(1, 0, 0), (1, 1, 0), (0, 0, 0), (0, 0, 1), (0, 1, 0)]
_LINES = (0.1, 0.3, 0.5, 0.7, 0.9)


class Text(EverydaySearch):
    name, family, description = "text", "text", "text and watermarks"
    budgets = {"quick": 10, "standard": 36, "thorough": 120}
    large_only = True
    share = 6

    def draws(self) -> list[Patch]:
        chance, (channels, height, width) = self.workspace.chance, self.subject.shape
        masks = torch.tensor(np.stack([self._word(width, height) for _ in range(self.budget)]))[:, None, None] / 255
        colours = torch.tensor(chance.choices(_COLOURS, k=self.budget)).float()[:, None, :channels, None, None]
        return [Patch(colour.expand(1, *self.subject.shape), mask) for colour, mask in zip(colours, masks, strict=True)]

    def _word(self, width: int, height: int) -> np.ndarray:
        chance, canvas = self.workspace.chance, Image.new("L", (width, height))
        word = "".join(
            chance.choices(chance.choice([string.ascii_uppercase, string.ascii_letters]), k=chance.randint(5, 8))
        )
        font = ImageFont.load_default(min(width, height) * chance.uniform(0.1, 0.18))
        centre = width * chance.uniform(0.4, 0.6), height * chance.choice(_LINES)
        ImageDraw.Draw(canvas).text(centre, word, 255, font, "mm", stroke_width=chance.choice([0, 0, 1]))
        return np.array(canvas)
