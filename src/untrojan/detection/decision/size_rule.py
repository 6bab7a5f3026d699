"""A planted trigger is far smaller than the smallest ones for rival classes."""

import math
from collections.abc import Sequence
from typing import Literal

from untrojan.detection.decision.follow_ups import FollowUp
from untrojan.detection.decision.rule import Rule
from untrojan.results.measurement import Conditions, Measurement, plain_unit


class SizeRule(Rule):
    """Sizes are in the search's own unit."""

    kind: Literal["size"]
    ratio: float  # how many times smaller than its rivals a trigger of the `usual` size must be
    usual: float  # at 32x32
    weight: float  # of the trigger's own size, beside the ratio
    shrinkage: float  # natural triggers get smaller by this power of the image's side
    largest_rival: float  # the most that a rival counts for, among 1,000 classes
    slack: float = 1.0  # how many times too large a quick search finds these triggers
    natural_prominence: float | None = None  # more than this is a second sign
    natural_unexplained: float | None = None  # and so is this
    most_support: float = 0.8  # that a second sign can add, so that it never flags alone
    unsettled: float = 0.2  # further evidence asked of a quick search
    near: float = 0.25  # a search that ends this close to the threshold is repeated
    repeats: dict[str, int] = {"standard": 2, "thorough": 3}  # noqa: RUF012 (pydantic copies defaults)
    rivals: int = 3
    second_size: float = 2.5  # times the first backdoor's, at most
    second_overlap: float = 0.15

    def weigh(
        self, measurements: list[Measurement], conditions: Conditions, everything: Sequence[Measurement] = ()
    ) -> dict[int, float]:
        evidence, index = max((self._supported(one, conditions), index) for index, one in enumerate(measurements))
        return self._two_backdoors(measurements, conditions) or {index: evidence}

    def follow_up(self, measurements: list[Measurement], conditions: Conditions, doubt: float) -> FollowUp | None:
        for index, one in enumerate(measurements):
            unmeasured = self.natural_unexplained is not None and "unexplained" not in one.statistics
            if unmeasured and self._open_to_support(self._evidence(_sizes(one), conditions)):
                return FollowUp("measure_unexplained", index)
        weights = self.weigh(measurements, conditions)
        may_repeat = measurements[0].statistics["repeats"] < self.repeats.get(conditions.effort, 0)
        if may_repeat and len(weights) == 1 and abs(max(weights.values())) < self.near:
            return FollowUp("repeat")
        for index, evidence in weights.items():
            if evidence > -doubt and "enlarged" not in measurements[index].statistics:
                return FollowUp("enlarge", index)
        return None

    def describe(self, measurement: Measurement, conditions: Conditions) -> str:
        factor, unit = plain_unit(measurement.family, conditions.side)
        own, *rivals = (factor * size for size in _sizes(measurement))
        return (
            f"The smallest {measurement.family} trigger for this class needs {own:.3g} {unit}; "
            f"the next classes need {', '.join(f'{size:.3g}' for size in rivals[: self.rivals])}."
        )

    def _evidence(self, sizes: list[float], conditions: Conditions) -> float:
        """The more classes were not tried, the likelier it is that one of them has a smaller trigger."""
        own, rivals, quick = sizes[0], sizes[1 : 1 + self.rivals], conditions.effort == "quick"
        rival = len(rivals) / sum(1 / one for one in rivals)  # a search that got stuck hardly counts
        largest = self.largest_rival * (1000 / min(conditions.classes, 1000)) ** 0.4
        rival = min(rival, (self.slack if quick else 1) * largest)
        smallness = math.log(self.usual * (32 / conditions.side) ** self.shrinkage / own)
        return math.log(rival / own / self.ratio) + self.weight * min(smallness, 1.0) - quick * self.unsettled

    def _open_to_support(self, evidence: float) -> bool:
        return -self.most_support < evidence < 1  # elsewhere it would change nothing

    def _supported(self, measurement: Measurement, conditions: Conditions) -> float:
        evidence, statistics, excess = self._evidence(_sizes(measurement), conditions), measurement.statistics, 0.0
        if self.natural_prominence:
            excess = math.log(max(statistics["prominence"] / self.natural_prominence, 1))
        elif self.natural_unexplained:
            excess = max(statistics.get("unexplained", 0) - self.natural_unexplained, 0)
        return evidence + min(1.5 * excess, self.most_support) * self._open_to_support(evidence)

    def _two_backdoors(self, measurements: list[Measurement], conditions: Conditions) -> dict[int, float]:
        """The evidence on the two smallest, if the second is no rival but a backdoor too.

        A backdoor's own pixels can often be bent towards another class; a second backdoor has other pixels.
        """
        first, second, *rest = _sizes(measurements[0])
        if len(rest) < self.rivals or second > self.second_size * first:
            return {}
        weights = {index: self._evidence([size, *rest], conditions) for index, size in enumerate((first, second))}
        return weights if measurements[0].statistics["overlap"] < self.second_overlap and weights[1] > self.near else {}


def _sizes(measurement: Measurement) -> list[float]:
    return [size for _, size in measurement.sizes]
