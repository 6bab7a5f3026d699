"""What the decision may ask of a scan before it is settled."""

from dataclasses import dataclass
from enum import Enum, auto


class When(Enum):
    """When a search is worth running."""

    ALWAYS = auto()
    MANY_RIVALS = auto()  # the images are small and the classes many, so that sizes can be compared
    NOTHING_FOUND = auto()
    NEAR_MISS = auto()  # nothing was found, but a comparison of sizes came close


@dataclass(frozen=True)
class FollowUp:
    """A further measurement: the search's method that makes it, and which of its measurements it is about, if one."""

    method: str
    index: int | None = None
