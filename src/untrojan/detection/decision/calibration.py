"""The calibration file: every threshold of the default scan. docs/scanning.md gives the reasoning."""

from functools import cache
from importlib.resources import files
from typing import Annotated, Literal

from pydantic import Field

from untrojan.detection.decision.caution import Caution
from untrojan.detection.decision.size_rule import SizeRule
from untrojan.detection.decision.success_rules import StripesRule, SuccessRule, WindowRule
from untrojan.results.base import Record


class Calibration(Record):
    """Margins are in units of evidence, whose threshold is 0."""

    format_version: Literal[1]
    confirmed: float  # success on held-out images that a finding needs
    doubt: float  # evidence this little below the threshold is inconclusive
    near_miss: float  # a size this close to the threshold earns further searches
    few_classes: int
    few_classes_doubt: float  # as `doubt`, with fewer classes than that
    second_family: float  # evidence that a second finding of another family needs
    caution: Caution
    rules: dict[str, Annotated[SizeRule | SuccessRule | StripesRule | WindowRule, Field(discriminator="kind")]]


@cache
def shipped_calibration() -> Calibration:
    return Calibration.model_validate_json(files(__package__).joinpath("calibration.json").read_bytes())
