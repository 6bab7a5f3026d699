"""The list of searches, in the order they run. Coverage, progress and each effort's searches derive from it."""

from untrojan.detection.search import Search
from untrojan.detection.searches import (
    additive,
    all_to_all,
    blends,
    coarse_patches,
    filters,
    free_blends,
    one_source,
    patches,
    pictures,
    quantisation,
    rotations,
    sinusoids,
    smooth,
    stickers,
    text,
    warps,
)

SEARCHES: list[type[Search]] = [
    # Everyday changes.
    stickers.Stickers,
    text.Text,
    blends.Blends,
    sinusoids.Sinusoids,
    quantisation.Quantisation,
    filters.Filters,
    warps.Warps,
    rotations.Rotations,
    # Climbs with few parameters.
    coarse_patches.CoarsePatches,
    one_source.OneSource,
    pictures.BlendedPictures,
    # Free-form triggers.
    patches.Patches,
    additive.AdditivePatterns,
    all_to_all.AllToAll,
    smooth.SmoothPatterns,
    free_blends.FreeBlends,
]
