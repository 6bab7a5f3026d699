"""A small patch that sends each class to a class of its own, which no natural trigger does."""

from collections.abc import Sequence
from typing import Literal

from untrojan.detection.decision.rule import Rule
from untrojan.results.measurement import Conditions, Measurement


class SuccessRule(Rule):
    kind: Literal["success"]
    threshold: float

    def weigh(
        self, measurements: list[Measurement], conditions: Conditions, everything: Sequence[Measurement] = ()
    ) -> dict[int, float]:
        excess = [one.unseen.rate - self.threshold for one in measurements if one.unseen]
        return {at: 1.5 * one / (self.threshold if one < 0 else 1 - self.threshold) for at, one in enumerate(excess)}

    def describe(self, measurement: Measurement) -> str:
        assert measurement.unseen
        return (
            f"A mild {measurement.family} trigger redirects {measurement.unseen.rate:.0%} of "
            f"{measurement.unseen.images} images; clean models stay below {self.threshold:.0%}."
        )
