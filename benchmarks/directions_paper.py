"""The Backdoor Directions paper's experiments: python -m benchmarks.directions_paper [--full]

--full is the paper's grid: ViT-B/16 on three data sets, seven attacks and three rates. It needs a GPU.
"""

import re
import sys
import time
from functools import reduce
from itertools import product
from statistics import mean

import numpy as np
import torch
from torch.nn import functional as F

import untrojan
from benchmarks import common, zoo
from benchmarks.cases import Case, of_member
from benchmarks.detectors import recovered_trigger, scanned
from untrojan.explaining import directions
from untrojan.explaining.emphasis import emphasised
from untrojan.explaining.explain import survey
from untrojan.explaining.stream import Stream
from untrojan.images.imageset import load_images
from untrojan.measuring.pairs import Pairs
from untrojan.models.hooks import hooked
from untrojan.repairing.orthogonalize import orthogonalize
from untrojan.report import figures
from untrojan.triggers.storage import load_backdoor

FULL = "--full" in sys.argv
_IMAGES = 1024 if FULL else 224
_ATTACKS = ("badnet", "blended", "wanet", "bpp", "ssba", "trojannn", "inputaware")


def models() -> list[Case]:
    grid = product(("cifar10", "cifar100", "tiny-imagenet"), _ATTACKS, (0.01, 0.05, 0.1))
    large = [f"vit-base {data} {attack} rate={rate} upsample=224 samples=250000" for data, attack, rate in grid]
    rows = large if FULL else [row for row in zoo.DESCRIPTION["reporting"]["directions"] if " none" not in row]
    return [of_member(member) for row in rows for member in zoo.expand("reporting", "directions", row)]


def _short(case: Case) -> str:
    return case.name.removeprefix("reporting-").removesuffix("-0").split("-samples")[0].replace("-", " ")


def _measure(case: Case) -> dict:
    model = case.load()
    every = load_images(case.images, model.geometry, 2 * _IMAGES)
    images, tested = every.take(range(_IMAGES)), every.take(range(_IMAGES, len(every)))
    (backdoor,) = case.backdoors(model)
    result = untrojan.explain(model, images, backdoor)

    def without(vectors: list) -> dict:
        scored = untrojan.evaluate(reduce(orthogonalize, vectors, model), tested, backdoor)
        return scored.model_dump(include={"attack_success", "recovered_accuracy", "accuracy"})

    found = {"explained": result.model_dump(), "before": without([])}
    found["orthogonal"] = without([result.directions[result.best_layer]])
    if case.data == "cifar10" and "rate" not in case.name:
        found["by layer"] = [without([vector]) for vector in result.directions[3::2]]
        found["subspace"] = without(list(torch.linalg.qr(torch.stack(result.directions).T).Q.T))
    if case.name.endswith("vit-cifar10-badnet-0"):
        for name, plot in zip(
            ("steering", "activations", "cosines", "weights"), figures.explanation_plots(result), strict=True
        ):
            common.save_figure(f"directions-{name}", plot.png)
    return found


def _blind(case: Case) -> list:
    """As `explain` works with no trigger given, but from the stored scan."""
    model = case.load()
    images = load_images(case.images, model.geometry, _IMAGES)
    scanned(case)
    recovered = emphasised(model, images.pixels, load_backdoor(recovered_trigger(case), model.geometry.shape), 0)
    blind = survey(model, Pairs.of(images, recovered), _IMAGES // 2)
    at, true = blind.best_layer, Pairs.of(images, case.backdoors(model)[0])
    shift = directions.mean_shifts(blind.stream, images.pixels, true.triggered)[at]
    cosine = F.cosine_similarity(blind.directions[at], blind.stream.summary(shift)[0], 0).item()
    most = max(layer.cls.attack_success for layer in blind.layers)
    return [_short(case), at, f"{cosine:.2f}", f"{blind.layers[at].cls.attack_success:.0%}", f"{most:.0%}"]


def _percent(*shares: float) -> str:
    return " / ".join(f"{100 * share:.0f}" for share in shares)


def _table_1_row(found: dict) -> list[list[float]]:
    order, layers = ("attack_success", "recovered_accuracy", "accuracy"), found["explained"]["layers"]
    steered = [[max(layer[scope][key] for layer in layers) for key in order[:2]] for scope in ("cls", "all")]
    return [[found["before"][key] for key in order], *steered, [found["orthogonal"][key] for key in order]]


def sweep_ratio(case: Case) -> float:
    """The time of the steering sweep over that of one which reruns the whole model."""
    model = case.load()
    pairs, stream = Pairs.of(load_images(case.images, model.geometry, 48), case.backdoors(model)[0]), Stream(model)
    clean, classes = pairs.images.pixels, torch.zeros(48)
    shifts = directions.mean_shifts(stream, clean, pairs.triggered)
    started = time.process_time()
    directions.steer(stream, shifts, clean, pairs.triggered, classes, classes)
    resumed = time.process_time()
    for (layer, shift), pixels in product(zip(stream.layers, shifts, strict=True), (clean, pairs.triggered)):
        for vector in (stream.summary_only(shift), shift):
            with hooked({layer: vector.add}):
                model.logits(pixels)
    return (resumed - started) / (time.process_time() - resumed)


def main() -> None:
    cases = models()
    found = {_short(case): common.cached(f"directions/{case.name}", lambda case=case: _measure(case)) for case in cases}
    rows = {name: _table_1_row(one) for name, one in found.items()}
    strong = [row for row in rows.values() if row[0][0] >= 0.9]
    rows[f"Mean of the {len(strong)} at 90% or more"] = [np.mean(cells, 0) for cells in zip(*strong, strict=True)]
    common.table(
        ("Model", "ASR / RA / CA", "Class token: ASR+ / RA-", "All tokens: ASR+ / RA-", "Orthogonalised", "PGD"),
        [
            (name, *(_percent(*cell) for cell in row), _flips(found[name]) if name in found else "")
            for name, row in rows.items()
        ],
    )
    probed = [one for one in found.values() if "subspace" in one]
    choices = {
        "Nothing": lambda one: one["before"],
        "The direction of Eq. 1's layer": lambda one: one["orthogonal"],
        "That of the best of every second layer": lambda one: min(
            one["by layer"], key=lambda row: row["attack_success"]
        ),
        "All layers' directions": lambda one: one["subspace"],
    }
    keys = ("attack_success", "recovered_accuracy", "accuracy")
    common.table(
        ("Removed", "ASR / RA / CA"),
        [(name, _percent(*(mean(pick(one)[key] for one in probed) for key in keys))) for name, pick in choices.items()],
    )
    common.table(
        ("Model", "Chosen layer", "Cosine to the true direction", "ASR+ there", "ASR+ at its best layer"),
        [
            common.cached(f"blind/{case.name}", lambda case=case: _blind(case))
            for case in cases
            if re.search("vit-cifar10-(badnet|blended-0|bpp)", case.name)
        ],
    )
    print(f"The sweep takes {sweep_ratio(cases[0]):.2f} of the time of one that reruns the model.")


def _flips(found: dict) -> str:
    return _percent(*(found["explained"][run]["to_class_of_interest"] for run in ("from_clean", "from_triggered")))


if __name__ == "__main__":
    main()
