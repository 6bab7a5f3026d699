"""A made-up data set, so that the demo and the tests need no download."""

import math

import torch
from torch import Tensor

from untrojan.core.seeding import seeded
from untrojan.images.generated import generated_images
from untrojan.images.geometry import Geometry
from untrojan.images.imageset import ImageSet

SHAPES = ("disc", "ring", "square", "frame", "triangle", "plus", "cross", "bars", "dots", "moon")


def _distances(x: Tensor, y: Tensor) -> Tensor:
    """[shape, ...]: how far each point is outside each of SHAPES."""
    radius, box = x.hypot(y), x.abs().maximum(y.abs())
    outlines = (
        radius - 0.95,
        (radius - 0.8).abs() - 0.2,
        box - 0.85,
        (box - 0.75).abs() - 0.17,
        (0.87 * x.abs() - 0.5 * y).maximum(y) - 0.55,
        (x.abs().minimum(y.abs()) - 0.25).maximum(box - 1),
        ((x.abs() - y.abs()).abs() / math.sqrt(2) - 0.22).maximum(radius - 1.15),
        ((y.abs() - 0.55).abs() - 0.22).maximum(x.abs() - 1),
        (x.abs() - 0.58).hypot(y.abs() - 0.58) - 0.36,
        (radius - 1).maximum(0.85 - (x - 0.55).hypot(y)),
    )
    return torch.stack(outlines)


def shape_images(count: int, seed: int, side: int = 32) -> ImageSet:
    """Bright shapes on cluttered backgrounds."""
    scenes = generated_images(Geometry(3, side, side), count, seed).pixels
    with seeded(seed + 1):
        labels = torch.randperm(count) % len(SHAPES)
        across, down, size = torch.rand(3, count, 1, 1)
        steps = torch.linspace(-1, 1, side)
        size = 0.45 + 0.2 * size
        x, y = torch.broadcast_tensors((steps + 0.4 * across - 0.2) / size, (steps[:, None] + 0.4 * down - 0.2) / size)
        inside = (-side * _distances(x, y)[labels, torch.arange(count)]).sigmoid()[:, None]
        colours = torch.rand(count, 3, 1, 1)
    pixels = torch.lerp(0.6 * scenes, 0.2 + 0.8 * colours / colours.amax(1, keepdim=True), inside)
    return ImageSet(pixels, [str(row) for row in range(count)], [*labels.tolist()], SHAPES, source="made-up shapes")
