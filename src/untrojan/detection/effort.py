"""How many images each effort uses. Each search states its own budgets."""

from dataclasses import dataclass, replace
from typing import Literal

from untrojan.inversion.subject import is_small
from untrojan.models.classifier import Classifier

EffortName = Literal["quick", "standard", "thorough"]
_FEW_CLASSES = 8
_LABELS = {True: 12, False: 6}  # that each draw is shown, in small images and in large


@dataclass(frozen=True)
class Effort:
    search_images: int
    held_out_images: int
    confirming_images: int
    rounds: tuple[int, ...]  # images for each everyday change, in each round of successive halving
    glance: int  # images that tell where a sticker works best
    sticker_passes: int  # of the screening that the free-form searches start from
    corrupted_images: int  # that tell whether the images are of the model's own kind

    @property
    def images(self) -> int:
        return self.search_images + self.held_out_images + self.confirming_images


EFFORTS = {
    "quick": Effort(80, 32, 24, (2, 5), 2, 500, 48),
    "standard": Effort(224, 96, 64, (2, 6, 16), 4, 3000, 224),
    "thorough": Effort(1024, 384, 128, (3, 8, 24), 8, 9000, 256),
}


def effort_for(name: str, classifier: Classifier) -> Effort:
    """Large images cost more, and the standard effort spends fewer of them."""
    if classifier.task == "multi-label":  # only the images that have a label can show it switched off
        effort, each = (
            EFFORTS["standard" if name == "quick" else name],
            min(classifier.classes, _LABELS[is_small(classifier)]),
        )
        held_out = effort.held_out_images * (1 + is_small(classifier))
        return replace(effort, held_out_images=held_out, rounds=tuple(max(count, each) for count in effort.rounds))
    if name != "standard" or is_small(classifier):
        return EFFORTS[name]
    effort = replace(EFFORTS[name], confirming_images=32, rounds=(2, 4, 8), glance=3, corrupted_images=128)
    if classifier.task == "embedding":  # every image counts for the one target
        return replace(effort, search_images=72, held_out_images=24)
    return replace(effort, search_images=144, held_out_images=80) if classifier.classes <= _FEW_CLASSES else effort
