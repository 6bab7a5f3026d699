"""The result of `trace`."""

from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from pydantic import Field, InstanceOf
from torch import Tensor

from untrojan.results.base import Audit, Record, Result
from untrojan.results.scan import Verdict

THRESHOLD = 0.5


@runtime_checkable
class Saves(Protocol):
    def save(self, path: Path) -> None: ...


class Suspects(Record):
    """Every suspect, in the order of its source."""

    names: InstanceOf[list[str]]  # a path below the source, or a row
    scores: Tensor  # from 0 to 1; NaN where the image could not be read
    predicted: Tensor  # -1 there

    @property
    def flags(self) -> Tensor:
        return self.scores >= THRESHOLD


class Shown(Record):
    name: str
    score: float
    pixels: Tensor
    place: Tensor | None  # a mask of where the trigger sits; None if it lies over the whole image


class TraceFinding(Record):
    """The suspects that carry one trigger."""

    target: int | None  # None where they go to many classes, or the model has none
    target_name: str | None = None
    images: int
    carried_by: str | None  # what was taken from them and put on other images; None for a given trigger
    success_rate: float | None  # of that
    control_rate: float | None  # of the same from the class's other images
    shown: list[Shown] = Field(default=[], exclude=True, repr=False)


class TraceResult(Result):
    """What `trace` returns."""

    command: Literal["trace"] = "trace"
    sha256: str
    audit: Audit  # its `images` are the suspects, hashed by their files' names, sizes and times, or their pixels
    verdict: Verdict
    reason: str | None = None  # why it is inconclusive
    findings: list[TraceFinding] = []
    trusted: int  # images
    groups_tried: int
    reused: int = 0  # suspects that a stopped run had already read
    histogram: list[int]  # of the scores, in even bins from 0 to 1
    suspects: Suspects | None = Field(default=None, exclude=True, repr=False)  # saved as images.csv
    triggered: Tensor | None = Field(default=None, exclude=True, repr=False)  # flagged images, for `repair`
    detector: InstanceOf[Saves] | None = Field(default=None, exclude=True, repr=False)  # for `Guard`

    @property
    def flagged(self) -> list[str]:
        """The flagged suspects' names. A result that was read from a file has none."""
        return [self.suspects.names[row] for row in self.suspects.flags.nonzero()[:, 0]] if self.suspects else []
