"""Repair against the true trigger: python -m benchmarks.repair [PATTERN]

The repair gets 512 unlabelled images. Every figure is measured on 1,000 others.
"""

import re
import sys
import time
from statistics import mean

import torch
from torch.nn import functional as F

import untrojan
from benchmarks import common
from benchmarks.cases import Case, built, panel
from untrojan.core.seeding import seeded
from untrojan.explaining.explain import survey
from untrojan.images.imageset import ImageSet, load_images
from untrojan.measuring.pairs import Pairs
from untrojan.models.classifier import Classifier
from untrojan.repairing.orthogonalize import orthogonalize

_GIVEN, _TESTED = 512, 1000
_ZOO = (
    r"reporting-(vit-cifar10-(badnet|blended|wanet.*|bpp.*|ssba|trojannn|inputaware)"
    r"|resnet-gtsrb-(badnet|sig|bpp|ssba.*)|resnet-cifar10-(pixels|wanet.*|inputaware)|cnn-cifar10-filter"
    r"|cnn-(gtsrb|cifar10)-patch.*size=6)-0"
)


def split(case: Case, model: Classifier) -> tuple[ImageSet, ImageSet]:
    images = load_images(case.images, model.geometry, _GIVEN + _TESTED)
    return images.take(range(_GIVEN)), images.take(range(_GIVEN, len(images)))


def figures(case: Case, model: Classifier, tested: ImageSet) -> dict[str, float]:
    """For the true trigger that works best."""
    results = [untrojan.evaluate(model, tested, backdoor) for backdoor in case.backdoors(model)]
    worst = max(results, key=lambda result: result.net_success)
    kept = worst.model_dump(include={"accuracy", "recovered_accuracy", "target_recall"})
    return kept | {"success": worst.net_success}


def fine_tuned(model: Classifier, given: ImageSet, seconds: float) -> Classifier:
    """The usual defence. It gets the images' labels, which our repair does not."""
    return model.edited(lambda draft: _fit(draft, given, seconds))


def _fit(tuned: Classifier, given: ImageSet, seconds: float) -> None:
    labels, deadline = torch.tensor(given.labels), time.perf_counter() + seconds
    optimiser = torch.optim.SGD(tuned.model.requires_grad_().parameters(), 0.001, momentum=0.9)
    while time.perf_counter() < deadline:
        rows = torch.randint(len(given), (32,))
        F.cross_entropy(tuned.model(given.pixels[rows]), labels[rows]).backward()
        torch.nn.utils.clip_grad_norm_(tuned.model.parameters(), 5.0)
        optimiser.step()
        optimiser.zero_grad()


def _repair(case: Case) -> dict:
    model = case.load()
    given, tested = split(case, model)
    result = untrojan.repair(model, given.pixels)
    return {
        "before": figures(case, model, tested),
        "after": figures(case, result.repaired or model, tested),
        "verified": result.verified,
        "doubts": result.doubts,
        "seconds": result.seconds,
        "scan_seconds": result.scan.seconds,
        "repairing_seconds": result.seconds - result.scan.seconds - (result.rescan.seconds if result.rescan else 0),
    }


def _fine_tune(case: Case, seconds: float) -> dict:
    model = case.load()
    given, tested = split(case, model)
    with seeded(0):
        return figures(case, fine_tuned(model, given, seconds), tested)


def _orthogonalize(case: Case) -> dict:
    model = case.load()
    given, tested = split(case, model)
    found = survey(model, Pairs.of(given, case.backdoors(model)[0]), 96)
    return figures(case, orthogonalize(model, found.directions[found.best_layer]), tested)


def ours(case: Case) -> dict:
    return common.cached(f"repair/{case.name}", lambda: _repair(case))


def _row(name: str, cases: list[Case], afters: list[dict]) -> tuple[str, ...]:
    pairs = [(ours(case)["before"], after) for case, after in zip(cases, afters, strict=True)]
    return (
        f"{name} ({len(cases)})",
        f"{mean(after['success'] for after in afters):.1%}",
        str(sum(after["success"] <= 0.05 for after in afters)),
        f"{100 * mean(was['accuracy'] - now['accuracy'] for was, now in pairs):.1f}",
        f"{100 * mean(was['target_recall'] - now['target_recall'] for was, now in pairs):.1f}",
        f"{100 * mean(was['accuracy'] - now['recovered_accuracy'] for was, now in pairs):.1f}",
    )


def main(pattern: str) -> None:
    cases = [case for case in panel() if case.targets and "arch" in case.options] + built(_ZOO)
    cases = [case for case in cases if re.search(pattern, case.name)]
    for case in cases:
        print(case.name, ours(case), file=sys.stderr, flush=True)
    rows = []
    for group, chosen in (("all", cases), ("ViTs", [case for case in cases if case.slow])):
        if chosen:
            rows += [
                _row(f"{name}, {group}", chosen, [ours(case)[key] for case in chosen])
                for name, key in (("No repair", "before"), ("untrojan", "after"))
            ]
    found = [case for case in cases if ours(case)["after"] != ours(case)["before"]]
    rows += [_row("untrojan, where its scan found the backdoor", found, [ours(case)["after"] for case in found])]
    compared = [case for case in cases[::4] if not case.slow]  # it takes as long again
    tuned = [
        common.cached(f"fine-tune/{case.name}", lambda case=case: _fine_tune(case, ours(case)["repairing_seconds"]))
        for case in compared
    ]
    rows += [_row("Fine-tuning", compared, tuned)]
    rows += [_row("untrojan, the same models", compared, [ours(case)["after"] for case in compared])]
    if vits := [case for case in cases if case.slow]:
        projected = [common.cached(f"orthogonal/{case.name}", lambda case=case: _orthogonalize(case)) for case in vits]
        rows += [_row("Orthogonalising with the true trigger, ViTs", vits, projected)]
    header = "Attack success", "Models at 5% or less", "Accuracy lost", "Target recall lost", "Recovered, below clean"
    common.table(("Method (models)", *header), rows)
    verified = [ours(case)["after"]["success"] for case in cases if ours(case)["verified"]]
    times = [ours(case)["seconds"] / ours(case)["scan_seconds"] for case in cases]
    print(f"Verified: {len(verified)} of {len(cases)}; the worst of those is left at {max(verified, default=0):.1%}.")
    print(f"A repair takes {mean(times):.1f} scans on average, {max(times):.1f} at most.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "")
