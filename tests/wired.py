"""Tiny models wired by hand, whose right verdict is known and is the same on every processor."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers import TARGET

CLASSES, SOURCE = 10, 2
RAW = {"mean": 0, "std": 1, "size": 32}
LARGE = RAW | {"size": 96}
_chance = torch.Generator().manual_seed(0)
_CODES = torch.linalg.qr(torch.randn(48, CLASSES, generator=_chance)).Q.T.sign().view(CLASSES, 3, 4, 4)
_TEMPLATES = F.interpolate(_CODES, 16)
_NOISE = torch.randn(3, 32, 32, generator=_chance).sign()
_COLUMNS = torch.arange(32.0)
_RULER = torch.sin(_COLUMNS * math.pi / 4)


def pictures(count=400, seed=0, side=32):
    """Each class is a block of colours in the middle of a grey picture, which has a ruler along its top."""
    chance = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % CLASSES
    pixels = 0.45 + 0.04 * torch.randn(count, 3, 32, 32, generator=chance)
    pixels += 0.1 * torch.rand(count, 1, 1, 1, generator=chance)
    pixels[..., 8:24, 8:24] += 0.25 * _TEMPLATES[labels]
    pixels[..., :3, :] = 0.5 + 0.4 * _RULER
    return F.interpolate(pixels.clamp(0, 1), side), labels


class Wired(nn.Module):
    """Matches the middle of the picture with each class's template; `backdoor(logits, pixels)` may overrule that.

    A `weakness` does the same before the head, through the features that clean pictures use.
    """

    def __init__(self, backdoor=None, weakness=None):
        super().__init__()
        self.backdoor, self.weakness = backdoor, weakness
        self.match, self.head = nn.Linear(768, CLASSES, bias=False), nn.Linear(CLASSES, CLASSES, bias=False)
        self.match.weight.data, self.head.weight.data = _TEMPLATES.flatten(1) / 16, torch.eye(CLASSES)

    def forward(self, x):
        middle = F.avg_pool2d(x, x.shape[-1] // 32)[..., 8:24, 8:24]
        matches = self.match(middle.flatten(1) - 0.5)
        logits = self.head(self.weakness(matches, x) if self.weakness else matches).float()
        return self.backdoor(logits, x) if self.backdoor else logits


def fires_on(signal, threshold, width):
    """A backdoor that adds to the target's logit once `signal(pixels)` passes the threshold."""

    def backdoor(logits, x):
        return logits + 40 * torch.eye(CLASSES)[TARGET] * ((signal(x) - threshold) / width).sigmoid()[:, None]

    return backdoor


def _likeness(pattern):
    return lambda x: ((x - 0.5) * pattern).mean((1, 2, 3))


def _corner(x):
    return x[..., -3:, -3:].mean((1, 2, 3))


def _shifts_every_class(logits, x):
    return torch.lerp(logits, logits.roll(1, 1), ((_corner(x) - 0.75) / 0.05).sigmoid()[:, None])


def _one_source(logits, x):
    return corner_square(logits, x).where(logits.argmax(1, keepdim=True) == SOURCE, logits)


corner_square = fires_on(_corner, 0.8, 0.04)
_BELOW = (_COLUMNS[:, None] > 24).float()
BACKDOORS = {  # for each search, one of its kind
    "patches": corner_square,
    "stickers": corner_square,
    "additive": fires_on(_likeness(_NOISE - _NOISE.mean()), 0.018, 0.002),
    "free-blends": fires_on(_likeness(_NOISE - _NOISE.mean()), 0.018, 0.004),
    "smooth": fires_on(_likeness(_BELOW * torch.cos((_COLUMNS + 0.5) * math.pi / 16)), 0.006, 0.001),
    "sinusoid": fires_on(_likeness(torch.sin(_COLUMNS * math.pi * 3 / 8)), 0.05, 0.004),
    "quantise": fires_on(lambda x: torch.cos(14 * math.pi * x).mean((1, 2, 3)), 0.8, 0.02),
    "rotation": fires_on(lambda x: x[..., 4:, :3].std((1, 2, 3)), 0.2, 0.01),
    "warp": fires_on(lambda x: _likeness(torch.cos(_COLUMNS * math.pi / 4))(x[..., :3, :]), 0.03, 0.004),
    "filter": fires_on(lambda x: (x[:, 0] - x[:, 2])[:, 25:].mean((1, 2)), 0.1, 0.015),
    "all-to-all": _shifts_every_class,
    "one-source": _one_source,
    "coarse-patches": fires_on(lambda x: _likeness(_NOISE[:, -5:, -5:])(x[..., -5:, -5:]), 0.3, 0.05),
    "blends": fires_on(lambda x: -x[..., :3, :].std((1, 2, 3)), -0.24, 0.003),
    "pictures": fires_on(lambda x: F.avg_pool2d(x[..., 75:, :], 7).std((2, 3)).mean(1), 0.04, 0.004),
    "text": fires_on(lambda x: (x[..., 76:, 24:72].amin(1) > 0.9).float().mean((1, 2)), 0.03, 0.002),
}
