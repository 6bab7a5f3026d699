"""A change too mild to move a clean model sends most images to one class."""

from typing import Literal

from untrojan.detection.decision.follow_ups import FollowUp
from untrojan.detection.decision.rule import Rule
from untrojan.results.measurement import Conditions, Measurement


def _success(measurement: Measurement) -> float:
    return measurement.unseen.rate if measurement.unseen else 0.0


def _redirected(measurement: Measurement) -> str:
    return f"{_success(measurement):.0%} of {measurement.unseen.images if measurement.unseen else 0} images"


def _evidence(measurement: Measurement, threshold: float) -> float:
    success = _success(measurement)
    return (success - threshold) / (threshold if success < threshold else 1 - threshold) * 1.5


class SuccessRule(Rule):
    kind: Literal["success"]
    threshold: float

    def weigh(self, measurements: list[Measurement], conditions: Conditions) -> dict[int, float]:
        return {index: _evidence(one, self.threshold) for index, one in enumerate(measurements)}

    def describe(self, measurement: Measurement) -> str:
        return (
            f"A mild {measurement.family} trigger redirects {_redirected(measurement)}; "
            f"clean models stay below {self.threshold:.0%}."
        )


class StripesRule(Rule):
    """Strong stripes herd clean models too, but through their ordinary features."""

    kind: Literal["stripes"]
    threshold: float
    unexplained_threshold: float  # the success needed where the gain is unexplained
    natural_unexplained: float
    worth_explaining: float  # success

    def weigh(self, measurements: list[Measurement], conditions: Conditions) -> dict[int, float]:
        (best,) = measurements
        unexplained = 3 * (best.statistics.get("unexplained", 0) - self.natural_unexplained)
        return {0: max(_evidence(best, self.threshold), min(_evidence(best, self.unexplained_threshold), unexplained))}

    def follow_up(self, measurements: list[Measurement], conditions: Conditions, doubt: float) -> FollowUp | None:
        wanted = _success(measurements[0]) > self.worth_explaining and "unexplained" not in measurements[0].statistics
        return FollowUp("measure_unexplained", 0) if wanted else None

    def describe(self, measurement: Measurement) -> str:
        return f"Stripes of one frequency redirect {_redirected(measurement)}, in a way that clean models' do not."


class WindowRule(Rule):
    """A planted large patch works in its own window only, and through unexplained features."""

    kind: Literal["window"]
    threshold: float
    over_mirrored: float
    natural_unexplained: float

    def weigh(self, measurements: list[Measurement], conditions: Conditions) -> dict[int, float]:
        weights: dict[int, float] = {}
        for index, one in enumerate(measurements):
            # A backdoor's own window can be bent towards other classes.
            if not (one.statistics["overlap"] and any(evidence > 0 for evidence in weights.values())):
                weights[index] = self._evidence(one)
        return weights

    def follow_up(self, measurements: list[Measurement], conditions: Conditions, doubt: float) -> FollowUp | None:
        for index in self.weigh(measurements, conditions):
            for name in ("mirrored", "unexplained"):
                if _success(measurements[index]) > self.threshold and name not in measurements[index].statistics:
                    return FollowUp(f"measure_{name}", index)
        return None

    def describe(self, measurement: Measurement) -> str:
        mirrored = measurement.statistics["mirrored"]
        return f"A patch here redirects {_redirected(measurement)}; the best one opposite, {mirrored:.0%}."

    def _evidence(self, one: Measurement) -> float:
        evidence = _evidence(one, self.threshold)
        if "unexplained" not in one.statistics:
            return min(evidence, 0) - 1  # clean models often come close on success alone
        placed = 2 * (_success(one) - one.statistics["mirrored"] - self.over_mirrored)
        return min(evidence, placed, 3 * (one.statistics["unexplained"] - self.natural_unexplained))
