"""What a scan measured, before anything was decided. A new rule can be tried on these with no model run."""

from typing import Literal

from pydantic import Field, InstanceOf
from torch import Tensor

from untrojan.core.tasks import Task
from untrojan.results.base import Record
from untrojan.triggers import Backdoor

WEAKEST_SHARE = 0.2  # of the images, which fall short of a measurement's `margin`


def plain_unit(family: str, side: float) -> tuple[float, str]:
    """For a reader: the factor on a measurement's `sizes`, and the unit that they then have."""
    return (side**2 / 100, "pixels") if family == "patch" else (1, "brightness steps of 255 on each pixel")


class Example(Record):
    """One held-out image, without and with a trigger."""

    clean: Tensor
    triggered: Tensor
    before: int
    after: int

    @classmethod
    def some(cls, clean: Tensor, triggered: Tensor, before: Tensor, after: Tensor) -> list[Example]:
        """The first few of these batches, not the best."""
        rows = zip(clean[:6].cpu(), triggered[:6].cpu(), before.tolist(), after.tolist(), strict=False)
        return [cls(clean=x.clone(), triggered=y.clone(), before=was, after=now) for x, y, was, now in rows]


class Hits(Record):
    """How many images a trigger sent to its target, out of those that it was tried on."""

    hits: int
    images: int

    @property
    def rate(self) -> float:
        return self.hits / max(self.images, 1)


class Measurement(Record):
    """One candidate trigger, and the raw figures about it."""

    search: str
    rule: str  # the entry of the calibration file that weighs it
    family: str
    target: int | None  # as the objective numbers them; None where classes go to different targets
    routes: dict[int, int] = {}
    statistics: dict[str, float] = {}
    sizes: list[
        tuple[int, float]
    ] = []  # classes and their smallest triggers: this one, then its rivals, smallest first
    unit: str = ""  # of those sizes
    unseen: Hits | None = None  # on images that the search never saw
    confirmed: Hits | None = None  # on others again, at full precision on the model as it was given
    backdoor: InstanceOf[Backdoor] | None = Field(default=None, exclude=True, repr=False)
    examples: list[Example] = Field(default=[], exclude=True, repr=False)

    def with_statistics(self, **statistics: float) -> Measurement:
        return self.model_copy(update={"statistics": self.statistics | statistics})


class Conditions(Record):
    """The facts about a model and its images that bear on what a measurement means."""

    task: Task = "classification"
    seen: Literal["layers", "scores", "labels"] = "layers"  # the most that can be read of the model
    classes: int
    side: float  # of a square with the input's area
    small: bool
    effort: str
    gradients: bool
    images: int
    generated: bool
    top_share: float  # of the images that get the commonest answer
    crowding: float  # how many times likelier than in an even spread two images are to share a class
    usual_margin: float | None = None  # by how many logits the answer to an image leads the next class
    variety: float | None = None  # of the images' embeddings, beside their distance from random pictures'
    likeness: float | None = None  # of the images' outlines, for a black box
    # How often the model is surer of an image than of a corrupted one. Out of distribution, that is a coin's toss.
    surer_than_turned: float | None = None
    surer_than_cut: float | None = None
