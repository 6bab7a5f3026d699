"""How many images each effort uses. Each search states its own budgets."""

from dataclasses import dataclass
from typing import Literal

EffortName = Literal["quick", "standard", "thorough"]


@dataclass(frozen=True)
class Effort:
    search_images: int
    held_out_images: int
    confirming_images: int
    glance: int  # images that tell where a sticker works best
    sticker_passes: int  # of the screening that the free-form searches start from
    corrupted_images: int  # that tell whether the images are of the model's own kind

    @property
    def images(self) -> int:
        return self.search_images + self.held_out_images + self.confirming_images


EFFORTS = {
    "quick": Effort(80, 32, 24, 2, 500, 48),
    "standard": Effort(224, 96, 64, 4, 3000, 224),
    "thorough": Effort(1024, 384, 128, 8, 9000, 256),
}
