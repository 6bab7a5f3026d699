"""Results of `evaluate` and `plant`."""

from typing import Literal

from pydantic import JsonValue

from untrojan.results.base import Audit, Record, Result


class Metrics(Record):
    """Shares from 0 to 1; None where there was nothing to measure on."""

    accuracy: float | None = None
    attack_success: float | None = None
    attack_baseline: float | None = None  # share of the same images that go there with no trigger
    recovered_accuracy: float | None = None
    target_precision: float | None = None
    target_recall: float | None = None

    @property
    def net_success(self) -> float:
        return (self.attack_success or 0.0) - (self.attack_baseline or 0.0)


class EvaluateResult(Metrics, Result):
    """What `evaluate` returns."""

    command: Literal["evaluate"] = "evaluate"
    sha256: str
    target: int | None
    audit: Audit


class PlantResult(Metrics, Result):
    """What `plant` returns."""

    command: Literal["plant"] = "plant"
    recipe: dict[str, JsonValue]
    targets: list[int | None]
    took_hold: bool | None
