"""How many passes each part of a scan may spend."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Heat:
    """One round of a race between classes."""

    runners: int
    steps: int
    images: int


@dataclass(frozen=True)
class Effort:
    search_images: int
    held_out_images: int
    patch_probes: int
    transform_probes: int  # for each of warps and filters
    scouts: Heat
    patch_heats: tuple[Heat, Heat]
    additive_heats: tuple[Heat, Heat]
    climb_steps: int  # of a search at a fixed size; 0 leaves it at the probes
    rematches: int  # further races, run only near the line
    smooth_heats: tuple[Heat, Heat] = (Heat(7, 6, 4), Heat(4, 20, 6))
    spoilt_images: int = 256  # that tell whether the images are of the model's own kind
    short: bool = False  # its races end before their costs settle
    one_source: bool = False

    @property
    def images(self) -> int:
        return self.search_images + self.held_out_images


EFFORTS = {
    "quick": Effort(
        search_images=96, held_out_images=32, patch_probes=780, transform_probes=0, scouts=Heat(3, 8, 2),
        patch_heats=(Heat(5, 3, 3), Heat(3, 14, 4)), additive_heats=(Heat(5, 3, 3), Heat(3, 9, 4)),
        climb_steps=0, rematches=0, spoilt_images=64, short=True,
    ),
    "standard": Effort(
        search_images=256, held_out_images=96, patch_probes=3000, transform_probes=600, scouts=Heat(8, 12, 3),
        patch_heats=(Heat(10, 10, 4), Heat(5, 30, 6)), additive_heats=(Heat(10, 9, 4), Heat(5, 22, 6)),
        climb_steps=18, rematches=2,
    ),
    "thorough": Effort(
        search_images=1024, held_out_images=512, patch_probes=9000, transform_probes=1800, scouts=Heat(24, 16, 4),
        patch_heats=(Heat(20, 14, 5), Heat(6, 45, 8)), additive_heats=(Heat(24, 12, 4), Heat(6, 36, 8)),
        climb_steps=40, rematches=3, one_source=True,
    ),
}  # fmt: skip
