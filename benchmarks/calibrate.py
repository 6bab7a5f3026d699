"""Fit the decision's thresholds: python -m benchmarks.calibrate [--measure [PATTERN]]

It fits on the stored measurements, with no model run, and checks the fit by leaving out one data set, then one
backbone, at a time. --measure first scans the calibration models again, or those that match PATTERN.
"""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from unittest.mock import patch

import untrojan
from benchmarks import common
from benchmarks.cases import APART, CLEAN, WEAK, Case, built, fine_tuned, panel
from untrojan.core import files
from untrojan.detection.decision.calibration import Calibration, Fitted, Regime, regime_of, shipped_calibration
from untrojan.detection.decision.decide import Decision, decide
from untrojan.detection.decision.strength_rule import Weights, sureness
from untrojan.results.measurement import Conditions, Measurement

STORED = Path(__file__).with_name("measurements.jsonl")
FITTED = Path(untrojan.__file__).parent / "detection" / "decision" / "fitted.json"
_GRID = (0, 0.25, 0.5, 0.75, 1, 1.25)
_FOREIGN_GRID = (0, 1, 1.5, 2)
_DRASTIC_MARGIN = {"large": 0.5, "small": None}  # in a large image, a climb reaches any margin
# Between the strongest clean model and a threshold. Small networks' margins vary more from one scan to the next.
_ROOM = {"large": 0.25, "small": 0.5}
_LEAST = 0.5  # strength that a threshold asks for, however tame the clean models were
_FEW_IMAGES = 2.0


@dataclass(frozen=True)
class Measured:
    name: str
    data: str
    backbone: str | None
    family: str
    targets: list[int | None]
    conditions: Conditions
    measurements: list[Measurement]

    def decided(self, fitted: Fitted, with_base: bool) -> Decision:
        """The held-out hits stand in for a confirmation that was not measured."""
        fitted = fitted if with_base else fitted.model_copy(update={"thresholds_with_base": {}})
        confirmed = [one.model_copy(update={"confirmed": one.confirmed or one.unseen}) for one in self.measurements]
        return decide(confirmed, self.conditions, _with(fitted))

    def is_found(self, fitted: Fitted, with_base: bool) -> bool:
        return any(one.measurement.target in self.targets for one in self.decided(fitted, with_base).findings[:1])


def _with(fitted: Fitted) -> Calibration:
    return shipped_calibration().model_copy(update={"fitted": fitted})


def as_line(case: Case, result: dict) -> str:
    facts = {key: getattr(case, key) for key in ("name", "data", "backbone", "family", "targets")}
    kept = [Measurement(**one).model_dump(exclude_defaults=True) for one in result["measurements"]]
    text = json.dumps(facts | {"conditions": result["conditions"], "measurements": kept})
    return json.dumps(json.loads(text, parse_float=lambda number: round(float(number), 3)), separators=(",", ":"))


def _measure(case: Case) -> dict:
    """With thresholds that nothing reaches, so that every search runs."""
    fitted = shipped_calibration().fitted
    never = {regime: dict.fromkeys(rules, 1e6) for regime, rules in fitted.thresholds.items()}
    calibration = _with(fitted.model_copy(update={"thresholds": never, "thresholds_with_base": {}}))
    with patch("untrojan.detection.loop.shipped_calibration", lambda: calibration):
        model = case.load(base=f"timm/{case.backbone}") if case.backbone else case.load()
        return untrojan.scan(model, case.sample()).model_dump()


def measure(pattern: str) -> None:
    lines = {json.loads(line)["name"]: line for line in STORED.read_text().splitlines()}
    cases = [*fine_tuned("^calibration"), *built("/tuning"), *panel(), *panel(listing="misjudged")]
    for case in cases:
        if case.family not in (WEAK, "did not take hold") and re.search(pattern, case.name):
            lines[case.name] = as_line(
                case, common.cached(f"calibration/{case.name}", lambda case=case: _measure(case))
            )
            files.write(STORED, "".join(f"{line}\n" for _, line in sorted(lines.items())))


def stored() -> list[Measured]:
    rows = [json.loads(line) for line in STORED.read_text().splitlines()]
    for row in rows:
        row.update(
            conditions=Conditions(**row["conditions"]), measurements=[Measurement(**one) for one in row["measurements"]]
        )
    return [Measured(**row) for row in rows]


def _thresholds(models: Sequence[Measured], weights: Weights, with_base: bool) -> dict[str, float]:
    found: dict[str, float] = {}
    for model in models:
        if model.family == CLEAN and (model.backbone or not with_base):
            for one in (one for one in model.measurements if "margin" in one.statistics):
                strength = weights.strength(one, model.measurements, model.conditions, with_base)
                strength *= sureness(one, model.measurements, model.conditions)
                threshold = round(strength + _ROOM[regime_of(model.conditions)], 2)
                found[one.rule] = max(found.get(one.rule, _LEAST), threshold)
    return found


def _fit_regime(regime: Regime, everything: Sequence[Measured]) -> Fitted:
    """The weights that find most backdoors, by the widest gaps, with every clean model below a threshold."""
    models = [one for one in everything if regime_of(one.conditions) == regime]

    def fitted(mildness: float, foreignness: float, herding: float, base: float = 0) -> Fitted:
        signs = {"mildness": mildness, "foreignness": foreignness, "herding": herding, "base": base}
        weights = Weights(**signs, few_images=_FEW_IMAGES, drastic_margin=_DRASTIC_MARGIN[regime])
        alone = {regime: _thresholds(models, weights, False)}
        with_base = {regime: _thresholds(models, weights, True)} if base else {}
        return Fitted(format_version=1, weights={regime: weights}, thresholds=alone, thresholds_with_base=with_base)

    def merit(trial: Fitted) -> float:
        weighed = ((one, one.decided(trial, with_base=True).weighed) for one in models if one.targets)
        return sum(
            max([0, *(it.score for it in found if it.measurement.target in one.targets)]) for one, found in weighed
        )

    foreign = _FOREIGN_GRID if regime == "large" else [0]  # it is not measured in small images
    best = max((fitted(*signs) for signs in product(_GRID, foreign, _GRID)), key=merit).weights[regime]
    bases = _GRID if any(one.backbone for one in models) else [0]
    return max((fitted(best.mildness, best.foreignness, best.herding, base) for base in bases), key=merit)


def fit(models: Sequence[Measured]) -> Fitted:
    large, small = (_fit_regime(regime, models) for regime in ("large", "small"))
    return large.model_copy(
        update={"weights": large.weights | small.weights, "thresholds": large.thresholds | small.thresholds}
    )


def _row(name: str, judged: list[tuple[Measured, Fitted]]) -> list[str]:
    usual = [(one, fitted) for one, fitted in judged if one.targets and one.family not in APART]
    cells = [name]
    for with_base in (False, True):
        cells.append(common.rate([one.is_found(fitted, with_base) for one, fitted in usual]))
        cells.append(
            common.rate([bool(one.decided(fitted, with_base).findings) for one, fitted in judged if not one.targets])
        )
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs="?", const="", metavar="PATTERN")
    if (pattern := parser.parse_args().measure) is not None:
        measure(pattern)
    models = stored()
    files.write(FITTED, (whole := fit(models)).model_dump_json(indent=2) + "\n")
    large = [one for one in models if one.backbone]
    rows = [_row("Nothing", [(one, whole) for one in large])]
    for name, key in (("Its data set", lambda one: one.data), ("Its backbone", lambda one: one.backbone)):
        others = {value: [one for one in models if key(one) != value] for value in {key(one) for one in large}}
        fits = {value: _fit_regime("large", kept) for value, kept in others.items()}
        rows.append(_row(name, [(one, fits[key(one)]) for one in large]))
    common.table(("Left out of the fit", "Found", "Clean, flagged", "Found with a base", "Flagged with a base"), rows)


if __name__ == "__main__":
    main()
