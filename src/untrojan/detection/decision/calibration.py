"""The calibration files: every threshold of the default scan. docs/scanning.md gives the reasoning."""

import json
from functools import cache
from importlib.resources import files
from typing import Annotated, Literal

from pydantic import Field

from untrojan.detection.decision.caution import Caution
from untrojan.detection.decision.rule import Rule
from untrojan.detection.decision.size_rule import SizeRule
from untrojan.detection.decision.strength_rule import StrengthRule, Weights
from untrojan.detection.decision.success_rule import SuccessRule
from untrojan.results.base import Record
from untrojan.results.measurement import Conditions
from untrojan.results.scan import Comparison

Regime = Literal["small", "large", "small scores", "large scores", "small embedding", "large embedding"]


class Fitted(Record):
    """What `python -m benchmarks.calibrate` fits: for each resolution and rule, a strength that no clean model had."""

    format_version: Literal[1]
    weights: dict[Regime, Weights]
    thresholds: dict[Regime, dict[str, float]]
    thresholds_with_base: dict[Regime, dict[str, float]]
    clean_scores: dict[Regime, list[float]] = {}  # of the clean models, under these thresholds  # noqa: RUF012


class Calibration(Record):
    """Margins are in units of evidence, whose threshold is 0."""

    format_version: Literal[1]
    confirmed: float  # success on the confirming images that a finding needs
    weakness: float  # success at which a natural trigger is shown
    doubt: float  # evidence this little below the threshold is inconclusive
    near_miss: float  # a size this close to the threshold earns further searches
    second_finding: float  # evidence that a second target needs, for each unit of 1 plus the first's
    fewest_rivals: int  # classes that the free-form rules were measured with
    caution: Caution
    free_form: dict[str, Annotated[SizeRule | SuccessRule, Field(discriminator="kind")]]
    labels_alone: SuccessRule  # in a small image; in a large one, natural triggers work every time too
    found_without_gradients: dict[Literal["small", "large"], str]  # as measured in docs/benchmarks.md
    fitted: Fitted

    def rule(self, name: str, conditions: Conditions) -> Rule | None:
        """None where no clean models like this one were measured with it."""
        if conditions.seen == "labels":
            return self.labels_alone if conditions.small and name in ("everyday", "one-source") else None
        regime = regime_of(conditions)
        if (threshold := self.fitted.thresholds[regime].get(name)) is not None:
            with_base = self.fitted.thresholds_with_base.get(regime, {}).get(name)
            weights, also = self.fitted.weights[regime], self.labels_alone if regime == "small scores" else None
            return StrengthRule(weights=weights, threshold=threshold, threshold_with_base=with_base, also=also)
        return self.free_form.get(name) if self.compares_classes(conditions) else None

    def comparison(self, score: float, conditions: Conditions) -> Comparison | None:
        """None where no clean model was measured as this one is."""
        scores = self.fitted.clean_scores.get(regime_of(conditions))
        if not scores or conditions.seen == "labels":
            return None
        return Comparison(clean_models=len(scores), came_as_far=sum(one >= score for one in scores))

    def compares_classes(self, conditions: Conditions) -> bool:
        """Elsewhere a free-form search finds natural triggers as small as planted ones, or has too few rivals."""
        return conditions.task == "classification" and conditions.small and conditions.classes >= self.fewest_rivals


def regime_of(conditions: Conditions) -> Regime:
    if conditions.task == "embedding":
        return "small embedding" if conditions.small else "large embedding"
    if conditions.seen == "layers":
        return "small" if conditions.small else "large"
    return "small scores" if conditions.small else "large scores"


@cache
def shipped_calibration() -> Calibration:
    set_by_hand, fitted = (
        json.loads(files(__package__).joinpath(name).read_bytes()) for name in ("calibration.json", "fitted.json")
    )
    return Calibration.model_validate(set_by_hand | {"fitted": fitted})
