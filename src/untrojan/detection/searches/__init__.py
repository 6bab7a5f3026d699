"""The list of searches, in the order they run. Coverage, progress and each effort's searches derive from it."""

from untrojan.detection.search import Search
from untrojan.detection.searches import (
    additive,
    all_to_all,
    filters,
    large_patches,
    one_source,
    patches,
    quantisation,
    rotations,
    sinusoids,
    smooth,
    stickers,
    warps,
)

SEARCHES: list[type[Search]] = [
    patches.Patches,
    additive.AdditivePatterns,
    stickers.Stickers,
    sinusoids.Sinusoids,
    quantisation.Quantisation,
    rotations.Rotations,
    warps.Warps,
    filters.Filters,
    all_to_all.AllToAll,
    one_source.OneSource,
    large_patches.LargePatches,
    smooth.SmoothPatterns,
]
