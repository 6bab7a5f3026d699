"""Triggers map images to images. Planting, searching, explaining and repairing share these formulas."""

from untrojan.triggers.additive import Additive
from untrojan.triggers.backdoor import Backdoor
from untrojan.triggers.base import Trigger
from untrojan.triggers.filter import Filter
from untrojan.triggers.generated import InputAware, Steganographic
from untrojan.triggers.patch import Patch, RoamingPatch
from untrojan.triggers.quantise import Quantise
from untrojan.triggers.warp import Warp

__all__ = [
    "Additive",
    "Backdoor",
    "Filter",
    "InputAware",
    "Patch",
    "Quantise",
    "RoamingPatch",
    "Steganographic",
    "Trigger",
    "Warp",
]
