"""Random pictures of overlapping shapes. They have the edges of photographs and cartoons, and no subject."""

import math
import random

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

_SMALLEST, _LARGEST = 0.025, 0.25  # a picture's usual shape, as a share of its side
_MOST_SHAPES = 400
_KINDS = (("oval",), ("box",), ("line",), ("oval", "box", "line"), ("oval", "line"), ("oval", "triangle"))
_SMOOTHING = 2  # drawn this much larger, and shrunk


def collage(chance: random.Random, shape: tuple[int, int, int]) -> Tensor:
    """[1, C, H, W]. Each has its own scale, contrast, colourfulness and kinds of shape."""
    channels, height, width = shape
    side = _SMOOTHING * max(height, width)
    saturation, contrast = chance.choice([0, 0.6, 1.5]), chance.choice([1, 2, 4])

    def colour() -> tuple[int, ...]:
        grey = 0.5 + contrast * (chance.random() - 0.5)
        return tuple(int(255 * min(max(grey + saturation * (chance.random() - 0.5), 0), 1)) for _ in range(3))

    canvas = Image.new("RGB", (side, side), chance.choice([(255, 255, 255), colour(), colour()]))
    pen, kinds, stroke = ImageDraw.Draw(canvas), chance.choice(_KINDS), max(2, side // 80)
    scale, reach = math.exp(chance.uniform(math.log(_SMALLEST), math.log(_LARGEST))), chance.choice([0.3, 0.55])
    outline, stretch = "black" if chance.random() < 0.4 else None, chance.choice([1, 1, 1.6, 0.63])
    count = min(int(1.2 * reach / scale**2) + 6, _MOST_SHAPES)
    for radius in sorted((min(0.6 * scale * chance.paretovariate(2), 0.4) for _ in range(count)), reverse=True):
        x, y = (side * (0.5 + chance.uniform(-reach, reach)) for _ in range(2))
        across, down = (side * radius * chance.uniform(0.5, 1.3) * factor for factor in (stretch, 1 / stretch))
        match chance.choice(kinds):
            case "oval":
                pen.ellipse((x - across, y - down, x + across, y + down), colour(), outline, stroke)
            case "box":
                pen.rectangle((x - across, y - down, x + across, y + down), colour(), outline, stroke)
            case "triangle":
                pen.regular_polygon((x, y, across + 1), 3, chance.randrange(120), colour(), outline, stroke)
            case "line":
                rise = down * chance.uniform(-2, 2)
                pen.line((x - 2 * across, y - rise, x + 2 * across, y + rise), colour(), stroke * chance.randint(1, 2))
    picture = canvas.resize((width, height), Image.Resampling.BILINEAR).convert("RGB" if channels == 3 else "L")
    return torch.tensor(np.atleast_3d(np.array(picture))).permute(2, 0, 1)[None] / 255
