"""A reviewed finding that no longer fails the gate."""

import datetime
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, StrictInt, StringConstraints

from untrojan.results.base import Record


class Waiver(Record):
    """One entry of a waiver file."""

    model_config = ConfigDict(extra="forbid")

    model: str = ""  # for the reader; the hash says which model it is
    sha256: Annotated[str, StringConstraints(to_lower=True, pattern="^[0-9a-fA-F]{64}$")]  # of all that decides outputs
    target: Annotated[StrictInt, Field(ge=0)] | Literal["all-to-all", "collapse"]  # or the mode, where there is none
    off: bool = False  # the trigger switches this label off
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    until: datetime.date  # the last day on which it holds, in UTC
