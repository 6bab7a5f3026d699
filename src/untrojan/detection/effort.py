"""How many images each effort uses. Each search states its own budgets."""

from dataclasses import dataclass
from typing import Literal

EffortName = Literal["quick", "standard", "thorough"]


@dataclass(frozen=True)
class Effort:
    search_images: int
    held_out_images: int
    sticker_passes: int  # of the screening that several searches start from
    corrupted_images: int  # that tell whether the images are of the model's own kind

    @property
    def images(self) -> int:
        return self.search_images + self.held_out_images


EFFORTS = {
    "quick": Effort(96, 32, 780, 64),
    "standard": Effort(256, 96, 3000, 256),
    "thorough": Effort(1024, 512, 9000, 256),
}
