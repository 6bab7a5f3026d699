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
    texture_probes: int
    transform_probes: int  # for each of warps and filters
    patch_heats: tuple[Heat, Heat]
    additive_heats: tuple[Heat, Heat]
    climb_steps: int  # of a search at a fixed size; 0 leaves it at the probes
    rematches: int  # further races, run only near the line
    one_source: bool = False

    @property
    def images(self) -> int:
        return self.search_images + self.held_out_images


EFFORTS = {
    "quick": Effort(64, 32, 640, 240, 0, (Heat(5, 4, 3), Heat(3, 16, 4)), (Heat(6, 4, 3), Heat(3, 12, 4)), 0, 0),
    "standard": Effort(
        256, 96, 2400, 900, 600, (Heat(10, 10, 4), Heat(5, 30, 6)), (Heat(16, 8, 4), Heat(5, 22, 6)), 18, 2
    ),
    "thorough": Effort(
        1024, 512, 8000, 2400, 1800, (Heat(20, 14, 5), Heat(6, 45, 8)), (Heat(48, 10, 4), Heat(6, 36, 8)), 40, 3, True
    ),
}
