"""Stand-in images for a scan that was given none."""

import torch
from torch import Tensor

from untrojan.core.seeding import seeded
from untrojan.images.geometry import Geometry
from untrojan.images.imageset import ImageSet
from untrojan.triggers.base import stretch

GENERATED = "generated"


def generated_images(geometry: Geometry, count: int, seed: int) -> ImageSet:
    """Overlapping shaded shapes, whose edges and spectrum resemble a photograph's; in grey, half are pen strokes."""
    channels, *size = geometry.shape

    def smooth(planes: int, cells: int) -> Tensor:
        return stretch(torch.randn(count, planes, cells, cells), size)

    with seeded(seed):
        pixels = 0.47 + 0.15 * smooth(1, 2) + 0.06 * smooth(channels, 2)
        for cells in (3, 3, 4, 5, 7, 10):
            colour = 0.47 + 0.25 * smooth(1, 1) + 0.09 * smooth(channels, 1) + 0.08 * smooth(1, 4)
            pixels = torch.lerp(pixels, colour, (12 * (smooth(1, cells) - 0.9)).sigmoid())
        pixels = pixels + 0.03 * smooth(1, max(2, min(size) // 2))
        if channels == 1:
            middle = stretch(torch.nn.functional.pad(torch.ones(1, 1, 5, 4), (2, 2, 2, 2)), size, "bilinear")
            pixels[::2] = ((1.8 - 6 * smooth(1, 4).abs()).clamp(0, 1) * (4 * middle - 2).clamp(0, 1))[::2]
    return ImageSet(pixels.clamp(0, 1), [str(row) for row in range(count)], [None] * count, source=GENERATED)
