"""Pixels moved along a smooth field."""

from untrojan.detection.mild_search import ClimbSearch
from untrojan.inversion import draws
from untrojan.inversion.spaces import WarpSpace
from untrojan.triggers import Warp


class Warps(ClimbSearch):
    name, description = "warp", "warps"
    size = 0.4  # pixels

    def space(self) -> WarpSpace:
        return WarpSpace(self.subject.shape[1])

    def draw(self, count: int) -> Warp:
        return draws.warps(count, self.subject.shape)
