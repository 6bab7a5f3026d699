"""Tints, contrast changes, blurring and sharpening."""

from untrojan.detection.mild_search import ClimbSearch
from untrojan.inversion import draws
from untrojan.inversion.spaces import FilterSpace
from untrojan.triggers import Filter


class Filters(ClimbSearch):
    name, description = "filter", "colour filters"
    size = 0.12  # RMS change to the pixels

    def space(self) -> FilterSpace:
        return FilterSpace(self.subject.search.pixels[:32])

    def draw(self, count: int) -> Filter:
        return draws.filters(count, self.subject.shape)
