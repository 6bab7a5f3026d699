"""The interface of a rule, which weighs the measurements of one search."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from untrojan.detection.decision.follow_ups import FollowUp
from untrojan.results.base import Record
from untrojan.results.measurement import Conditions, Measurement


class Rule(Record):
    # Any change to the whole of an out-of-distribution image tends to one class, so most families pay double.
    caution_factor: float = 2
    counts_images: ClassVar[bool] = False  # its evidence already allows for how many there were

    @abstractmethod
    def weigh(
        self, measurements: list[Measurement], conditions: Conditions, everything: Sequence[Measurement] = ()
    ) -> dict[int, float]:
        """The evidence of each measurement that counts, by its index. Above 0, a trigger looks planted.

        `everything` is what all the searches have measured.
        """

    @abstractmethod
    def describe(self, measurement: Measurement, conditions: Conditions) -> str:
        """The evidence in one sentence."""

    def allowing(self, evidence: float, caution: float, sureness: float) -> float:
        """What is left of the evidence after the allowances for poor images and for an unsure model."""
        return evidence - caution * self.caution_factor

    def success_needed(self, measurement: Measurement, least: float) -> float:
        """On the confirming images. Every finding needs the `least`."""
        return least

    def follow_up(self, measurements: list[Measurement], conditions: Conditions, doubt: float) -> FollowUp | None:
        """What else is needed to weigh these."""
        return None
