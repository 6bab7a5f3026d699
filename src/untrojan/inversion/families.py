"""The free-form families whose smallest trigger can be searched for."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from untrojan.inversion.spaces import AdditiveSpace, PatchSpace, SmoothSpace, Space
from untrojan.triggers import Additive, Patch, Trigger


@dataclass(frozen=True)
class Family:
    name: str
    space: Space
    start: float  # size
    bounds: tuple[float, float]
    unit: str
    scale: float  # from a size to that unit
    blank: Callable[[Tensor], Trigger]  # a cold start for each of some images


PATCHES = Family(
    "patch", PatchSpace(), 1 / 64, (1e-4, 0.2), "% of the image", 100,
    lambda like: Patch(torch.rand_like(like), torch.full_like(like[:, :1], 1 / 64)),
)  # fmt: skip
PATTERNS = Family(
    "additive", AdditiveSpace(), 0.02, (5e-4, 0.25), "RMS, in 255ths", 255,
    lambda like: Additive(0.005 * torch.randn_like(like)),
)  # fmt: skip
SMOOTH_PATTERNS = Family(
    "smooth", SmoothSpace(), 0.06, (5e-4, 0.4), "RMS, in 255ths", 255,
    lambda like: Additive(torch.zeros_like(like)),
)  # fmt: skip
