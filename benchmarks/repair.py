"""Repair against the true trigger: python -m benchmarks.repair [PATTERN] [--base]

The repair gets unlabelled images and never the trigger. Every figure is measured on other images.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path
from statistics import mean, median

import untrojan
from benchmarks import common
from benchmarks.cases import WEAK, Case, built, fine_tuned, panel
from untrojan.core import files
from untrojan.core.seeding import seeded
from untrojan.images.imageset import ImageSet, load_images
from untrojan.inversion.subject import is_small
from untrojan.models.classifier import Classifier
from untrojan.report.pictures import png

COST_AND_OUTCOME = ("Time", "Peak memory", "Verified", "Success left")
_TESTED_WHEN_TIMED = 120


def groups() -> dict[str, list[Case]]:
    others = [*panel(), *panel(listing="misjudged", pattern="^(?!panel-tm)")]
    every = {
        "Fine-tuned": fine_tuned("^repair-test"),
        "Small": built("^repair/"),
        "Panel": others,
        "Fine-tuned, for tuning": fine_tuned("^repair-tuning"),
        "Small, for tuning": built("/tuning-"),
    }
    return {
        name: [case for case in cases if case.targets and case.family not in (WEAK, "did not take hold")]
        for name, cases in every.items()
    }


def split(case: Case, model: Classifier) -> tuple[ImageSet, ImageSet]:
    """Three fifths are given, and the rest tested on, up to a limit."""
    given, tested = (512, 1000) if is_small(model) else (384, 300)
    images = load_images(case.images, model.geometry, given + tested)
    given = min(given, len(images) * 3 // 5)
    return images.take(range(given)), images.take(range(given, min(given + tested, len(images))))


def figures(case: Case, model: Classifier, tested: ImageSet) -> dict[str, float]:
    """For the true trigger that works best."""
    with seeded(0):
        results = [untrojan.evaluate(model, tested, backdoor) for backdoor in case.backdoors(model)]
    worst = max(results, key=lambda result: result.net_success)
    return worst.model_dump(include={"accuracy", "target_recall"}) | {"success": max(worst.net_success, 0)}


def _repair(case: Case, with_base: bool) -> dict:
    model = case.load(**{"base": f"timm/{case.backbone}"} if with_base else {})
    given, tested = split(case, model)
    result = untrojan.repair(model, given.pixels)
    kept = result.model_dump(
        include={"verified", "doubts", "seconds", "attempts", "rounds", "challenges", "towards_base"}
    )
    if result.repaired:
        kept["before"] = common.cached(f"unrepaired/{case.name}", lambda: figures(case, model, tested), ours=False)
        kept["after"] = figures(case, result.repaired, tested)
    return kept


def by_command_line(case: Case, *options: str, **environment: str) -> dict:
    """The result, with the process's peak memory and the figures of the model that it wrote."""
    given, tested = split(case, case.load())
    with tempfile.TemporaryDirectory() as folder:
        images, out = Path(folder, "images"), Path(folder, "out")
        for number, pixels in enumerate(given.pixels):
            files.write(images / f"{number}.png", png(pixels))
        run = common.fresh_process("repair", case.path, "--images", images, "--out", out, *options, **environment)
        return run | figures(case, untrojan.load(out), tested.take(range(_TESTED_WHEN_TIMED)))


def cost_and_outcome(run: dict) -> tuple[object, ...]:
    return f"{run['seconds']:.0f} s", f"{run['peak_gb']:.1f} GB", run["verified"], f"{run['success']:.1%}"


def _row(name: str, runs: list[dict]) -> tuple[object, ...]:
    found = [run for run in runs if "after" in run]
    verified = [run["after"]["success"] for run in found if run["verified"]]

    def lost(key: str) -> str:
        return f"{100 * mean(run['before'][key] - run['after'][key] for run in found if run['before'][key]):.1f}"

    success = (f"{mean(run[when]['success'] for run in found):.1%}" for when in ("before", "after"))
    counts = f"{len(found)}/{len(runs)}", f"{len(verified)}/{len(found)}", f"{max(verified, default=0):.1%}"
    seconds = f"{median(run['seconds'] for run in found):.0f} s"
    return name, *counts, *success, lost("accuracy"), lost("target_recall"), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="^(?!.*tuning)")
    parser.add_argument("--base", action="store_true", help="repair the fine-tuned models, with their bases")
    arguments, rows = parser.parse_args(), []
    for name, cases in groups().items():
        runs = []
        for case in cases:
            if re.search(arguments.pattern, case.name) and (case.backbone or not arguments.base):
                key = f"repair{'-with-base' * arguments.base}/{case.name}"
                runs.append(common.cached(key, lambda case=case: _repair(case, arguments.base)))
                print(case.name, runs[-1].get("after"), runs[-1]["doubts"], file=sys.stderr, flush=True)
        rows += [_row(name, runs)] if any("after" in run for run in runs) else []
    header = "Found", "Verified", "Worst verified", "Success before", "After", "Accuracy lost", "Target recall lost"
    common.table(("Models", *header, "Median time"), rows)


if __name__ == "__main__":
    main()
