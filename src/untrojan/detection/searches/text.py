"""Lines of text across the image; then single words in the leading style."""

import string
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from untrojan.detection.everyday_search import EverydaySearch
from untrojan.inversion.halving import best_for
from untrojan.triggers import Backdoor, Patch

_COLOURS = [(1, 1, 1), (1, 0, 0), (1, 1, 1), (1, 1, 0), (1, 1, 1), (0, 0, 0), (0, 0, 1), (0, 1, 0)]
_LINES = (0.11, 0.3, 0.5, 0.7, 0.89)
_WORDS_A_LINE = 3


@dataclass(frozen=True)
class _Style:
    colour: tuple[int, ...]
    height: float  # of the image's shorter side
    alphabet: str
    bold: bool


class Text(EverydaySearch):
    name, family, description = "text", "text", "text and watermarks"
    budgets = {"quick": 10, "standard": 32, "thorough": 120}
    large_only = True
    share = 6

    def draws(self) -> list[Patch]:
        chance, alphabets = self.workspace.chance, (string.ascii_uppercase, string.ascii_letters, string.ascii_letters)
        styles = [
            _Style(
                _COLOURS[at % len(_COLOURS)], chance.uniform(0.1, 0.2), chance.choice(alphabets), chance.random() < 0.3
            )
            for at in range(self.budget)
        ]
        self.styles = {self._written(style, _LINES[::2], 16): style for style in styles}
        return list(self.styles)

    def refined(self, leader: Backdoor) -> list[Backdoor]:
        assert isinstance(leader.trigger, Patch) and leader.target is not None
        style, chance = self.styles[leader.trigger], self.workspace.chance
        words = [self._written(style, (line,), chance.randint(6, 9)) for line in _LINES * _WORDS_A_LINE]
        return [leader, Backdoor(best_for(self.subject, words, leader.target, (2, 6)), leader.target)]

    def _written(self, style: _Style, lines: tuple[float, ...], letters: int) -> Patch:
        chance, (channels, height, width) = self.workspace.chance, self.subject.shape
        canvas, font = (
            Image.new("L", (width, height)),
            ImageFont.load_default(max(1, min(width, height) * style.height)),
        )
        for line in lines:
            centre, text = (width * chance.uniform(0.4, 0.6), height * line), chance.choices(style.alphabet, k=letters)
            ImageDraw.Draw(canvas).text(centre, "".join(text), 255, font, "mm", stroke_width=int(style.bold))
        colour = torch.tensor(style.colour[:channels]).float().view(1, -1, 1, 1)
        return Patch(colour.expand(1, *self.subject.shape), torch.tensor(np.array(canvas))[None, None] / 255)
