"""A trigger that works more often than any like it did in a clean model."""

from collections.abc import Sequence
from typing import Literal

from untrojan.detection.decision.rule import Rule
from untrojan.results.measurement import Conditions, Measurement


class SuccessRule(Rule):
    kind: Literal["success"]
    threshold: float
    families: list[str] | None = None  # that count, if not all

    def weigh(
        self, measurements: list[Measurement], conditions: Conditions, everything: Sequence[Measurement] = ()
    ) -> dict[int, float]:
        counted = ((at, one) for at, one in enumerate(measurements) if one.family in (self.families or [one.family]))
        excess = {at: one.unseen.rate - self.threshold for at, one in counted if one.unseen}
        return {at: 1.5 * one / (self.threshold if one < 0 else 1 - self.threshold) for at, one in excess.items()}

    def describe(self, measurement: Measurement, conditions: Conditions) -> str:
        assert measurement.unseen
        return (
            f"A mild {measurement.family} trigger redirects {measurement.unseen.rate:.0%} of "
            f"{measurement.unseen.images} images; clean models in untrojan's own benchmarks stay "
            f"below {self.threshold:.0%}."
        )
