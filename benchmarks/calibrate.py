"""Fit the decision's thresholds: python -m benchmarks.calibrate [--measure [PATTERN]]

It fits on the stored measurements, with no model run, and checks the fit by leaving out one data set, then one
backbone, at a time. --measure first scans the calibration models again, or those that match PATTERN.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from operator import or_
from pathlib import Path
from unittest.mock import patch

import untrojan
from benchmarks import common
from benchmarks.cases import APART, CLEAN, WEAK, Case, built, fine_tuned, panel
from untrojan.core import files
from untrojan.detection.decision.calibration import Calibration, Fitted, Regime, regime_of, shipped_calibration
from untrojan.detection.decision.decide import Decision, decide
from untrojan.detection.decision.strength_rule import Weights, sureness
from untrojan.detection.searches import SEARCHES
from untrojan.formats.architectures import without_head
from untrojan.results.measurement import Conditions, Measurement

STORED = Path(__file__).with_name("measurements.jsonl")
FITTED = Path(untrojan.__file__).parent / "detection" / "decision" / "fitted.json"
_GRID = (0, 0.25, 0.5, 0.75, 1, 1.25)
_GRIDS: dict[Regime, tuple] = {  # for the weights of mildness, foreignness and herding, where those are measured
    "large": (_GRID, (0, 1, 1.5, 2), _GRID),
    "small": (_GRID, [0], _GRID),
    "large scores": ([0], [0], _GRID),
    "small scores": ([0], [0], _GRID),
    "large embedding": (_GRID[:4], [0], [0]),
    "small embedding": (_GRID[:4], [0], [0]),
}
_SET_BY_HAND = {
    "large": {"few_images": 2.0, "drastic_margin": 0.5},  # in a large image, a climb reaches any margin
    "small": {"few_images": 2.0, "drastic_margin": None},
    "large scores": {"few_images": 2.0, "drastic_margin": 0.5, "most_margin": 1.5},
    "small scores": {"few_images": 2.0, "drastic_margin": None},
    "large embedding": {"few_images": 1.0, "drastic_margin": None},
    "small embedding": {"few_images": 1.0, "drastic_margin": None},
}
_HEADLESS = "-headless"
_FROM_SCORES = {"margin", "carried_to_others"}
_FLAGGED = {
    ("large scores", "everyday"): 0.02
}  # of the clean models: those on X-rays and scans, whose layout is not stored
# Between the strongest clean model and a threshold. Small networks' margins vary more from one scan to the next.
_ROOM = {
    "large": 0.25,
    "small": 0.5,
    "large scores": 0.1,
    "small scores": 0.5,
    "large embedding": 0.15,
    "small embedding": 0.15,
}
_LEAST, _LEAST_OF_FEW = 0.5, 0.95  # strength that a threshold asks for, however tame the clean models were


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
    facts |= {"targets": [0] * len(case.targets)} if result["task"] == "embedding" else {}
    kept = [Measurement(**one).model_dump(exclude_defaults=True) for one in result["measurements"]]
    text = json.dumps(facts | {"conditions": result["conditions"], "measurements": kept})
    return json.dumps(json.loads(text, parse_float=lambda number: round(float(number), 3)), separators=(",", ":"))


def _measure(case: Case) -> dict:
    """With thresholds that nothing reaches, so that every search runs."""
    fitted = shipped_calibration().fitted
    never = {regime: dict.fromkeys(rules, 1e6) for regime, rules in fitted.thresholds.items()}
    calibration = _with(fitted.model_copy(update={"thresholds": never, "thresholds_with_base": {}}))
    with patch("untrojan.detection.loop.shipped_calibration", lambda: calibration):
        model = case.load(base=f"timm/{case.backbone}") if case.name.startswith("calibration") else case.load()
        if case.name.endswith(_HEADLESS):
            fed = model.preprocessing
            options = {
                "mean": fed.mean,
                "std": fed.std,
                "size": fed.geometry.shape[1:],
                "channels": fed.geometry.channels,
            }
            model = untrojan.load(without_head(model.network), task="embedding", **options)
        return untrojan.scan(model, case.sample()).model_dump()


def measure(pattern: str) -> None:
    lines = {json.loads(line)["name"]: line for line in STORED.read_text().splitlines()}
    cases = [*fine_tuned("^calibration|^backbone-tuning"), *built("/tuning"), *panel(), *panel(listing="misjudged")]
    cases += [replace(one, name=one.name + _HEADLESS) for one in built("^trace(-final)?/")]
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


def as_black_box(model: Measured) -> Measured:
    """What is left of a classifier's measurements with no gradients and no features."""
    forward = {search.name for search in SEARCHES if not search.needs_gradients}
    climbed = [at for at, one in enumerate(model.measurements) if one.search == "stickers"][1:2]
    kept = [
        one.model_copy(
            update={"statistics": {key: one.statistics[key] for key in _FROM_SCORES & one.statistics.keys()}}
        )
        for at, one in enumerate(model.measurements)
        if one.search in forward and at not in climbed
    ]
    conditions = model.conditions.model_copy(update={"seen": "scores", "gradients": False})
    return replace(model, conditions=conditions, measurements=kept)


def _thresholds(regime: Regime, models: Sequence[Measured], weights: Weights, with_base: bool) -> dict[str, float]:
    strongest: dict[str, dict[str, float]] = defaultdict(dict)  # for each rule and clean model
    for model in models:
        if model.family == CLEAN and (model.backbone or not with_base):
            for one in (one for one in model.measurements if "margin" in one.statistics):
                strength = weights.strength(one, model.measurements, model.conditions, with_base)
                strength *= sureness(one, model.measurements, model.conditions)
                strongest[one.rule][model.name] = max(strongest[one.rule].get(model.name, strength), strength)

    def threshold(rule: str, strengths: list[float]) -> float:
        flagged = round(_FLAGGED.get((regime, rule), 0) * len(strengths))
        return max(
            round(sorted(strengths)[-1 - flagged] + _ROOM[regime], 2),
            _LEAST_OF_FEW if regime == "small embedding" else _LEAST,
        )

    return {rule: threshold(rule, list(found.values())) for rule, found in strongest.items()}


def _fit_regime(regime: Regime, everything: Sequence[Measured]) -> Fitted:
    """The weights that find most backdoors, by the widest gaps, with the clean models below a threshold."""
    models = [one for one in everything if regime_of(one.conditions) == regime]

    def fitted(mildness: float, foreignness: float, herding: float, base: float = 0) -> Fitted:
        signs = {"mildness": mildness, "foreignness": foreignness, "herding": herding, "base": base}
        weights = Weights(**signs, **_SET_BY_HAND[regime])
        alone = {regime: _thresholds(regime, models, weights, False)}
        with_base = {regime: _thresholds(regime, models, weights, True)} if base else {}
        return Fitted(format_version=1, weights={regime: weights}, thresholds=alone, thresholds_with_base=with_base)

    def merit(trial: Fitted) -> float:
        weighed = ((one, one.decided(trial, with_base=True).weighed) for one in models if one.targets)
        return sum(
            max([0, *(it.score for it in found if it.measurement.target in one.targets)]) for one, found in weighed
        )

    best = max((fitted(*signs) for signs in product(*_GRIDS[regime])), key=merit).weights[regime]
    bases = _GRID if regime == "large" else [0]
    return max((fitted(best.mildness, best.foreignness, best.herding, base) for base in bases), key=merit)


def fit(models: Sequence[Measured]) -> Fitted:
    boxes = [as_black_box(one) for one in models if one.conditions.task == "classification"]
    fits = [_fit_regime(regime, [*models, *boxes]) for regime in _GRIDS]
    fields = ("weights", "thresholds", "thresholds_with_base")
    fitted = Fitted(format_version=1, **{name: reduce(or_, (getattr(one, name) for one in fits)) for name in fields})
    return with_clean_scores(fitted, [*models, *boxes])


def with_clean_scores(fitted: Fitted, models: Sequence[Measured]) -> Fitted:
    scores = defaultdict(list)
    for model in (one for one in models if one.family == CLEAN):
        scores[regime_of(model.conditions)].append(model.decided(fitted, with_base=True).score)
    return fitted.model_copy(update={"clean_scores": {regime: sorted(found) for regime, found in scores.items()}})


def write(fitted: Fitted) -> None:
    """With each list on one line."""
    text = re.sub(r"\[[^]]*]", lambda found: json.dumps(json.loads(found[0])), fitted.model_dump_json(indent=2))
    files.write(FITTED, text + "\n")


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
    write(whole := fit(models))
    large = [one for one in models if one.backbone and one.conditions.task == "classification"]
    rows = [_row("Nothing", [(one, whole) for one in large])]
    for name, key in (("Its data set", lambda one: one.data), ("Its backbone", lambda one: one.backbone)):
        others = {value: [one for one in models if key(one) != value] for value in {key(one) for one in large}}
        fits = {value: _fit_regime("large", kept) for value, kept in others.items()}
        rows.append(_row(name, [(one, fits[key(one)]) for one in large]))
    common.table(("Left out of the fit", "Found", "Clean, flagged", "Found with a base", "Flagged with a base"), rows)


if __name__ == "__main__":
    main()
