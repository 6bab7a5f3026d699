"""Side by side with other tools: python -m benchmarks.races [SECTION...]

Sections: release, repair, peers. The first two need UNTROJAN_RELEASE, a checkout of release 0.1.0.
"""

import io
import os
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import mean, median

import untrojan
from benchmarks import common
from benchmarks.baselines.mm_bd import STEPS, largest_margin
from benchmarks.cases import Case, fine_tuned
from benchmarks.detectors import VIT_TINY
from benchmarks.repair import COST_AND_OUTCOME, by_command_line, cost_and_outcome
from benchmarks.timings import seconds, square_trigger, timed
from untrojan.core.seeding import seeded
from untrojan.models.classifier import Classifier

_TIMED_STEPS = 30  # of MM-BD, on one class


def _released(name: str, *arguments: object) -> dict:
    source = str(Path(os.environ["UNTROJAN_RELEASE"], "src"))
    return common.cached(f"0.1.0/{name}", partial(common.fresh_process, *arguments, PYTHONPATH=source), ours=False)


def _judged(case: Case, result: dict) -> str:
    first = [finding["target"] for finding in result["findings"][:1]]
    return f"{result['seconds']:.1f} s, {'right' if first == case.targets else 'wrong'}"


def release() -> None:
    rows, ratios = [], {False: [], True: []}
    for case in fine_tuned("^timing-00[0-7]"):
        before, now = _released(case.name, "scan", *case.arguments), timed(case.name, "scan", *case.arguments)
        ratios[bool(case.targets)].append(ratio := before["seconds"] / now["seconds"])
        rows.append((case.name, _judged(case, before), _judged(case, now), f"{ratio:.1f}"))
    common.table(("Model", "0.1.0", "Now", "Ratio"), rows)
    print(f"Median ratios: {median(ratios[False]):.1f} on clean models, {median(ratios[True]):.1f} on backdoored ones.")
    arguments = "explain", VIT_TINY, "--images", common.images_path("photos"), "--effort=quick", *square_trigger(224)
    before, now = _released("explain", *arguments)["seconds"], timed("ViT-Tiny", *arguments)["seconds"]
    print(f"Explaining ViT-Tiny: {before:.1f} s, now {now:.1f} s.")


def repair() -> None:
    (case,) = fine_tuned("^repair-test-002")
    source = str(Path(os.environ["UNTROJAN_RELEASE"], "src"))
    runs = {"0.1.0": common.cached("0.1.0/repair", partial(by_command_line, case, PYTHONPATH=source), ours=False)}
    runs["Now"] = common.cached("timings/repair-race", partial(by_command_line, case))
    rows = [(name, *cost_and_outcome(one)) for name, one in runs.items()]
    common.table(("Release", *COST_AND_OUTCOME), rows)


def _mithridatium(model: Classifier) -> dict:
    from mithridatium.defenses.mmbd import run_mmbd
    from mithridatium.utils import PreprocessConfig

    fed, report = model.preprocessing, {}
    config = PreprocessConfig(model.geometry.shape, mean=fed.mean, std=fed.std, num_classes=model.classes)
    with redirect_stdout(io.StringIO()):
        spent = seconds(lambda: report.update(run_mmbd(model.network, config)))
    return {"seconds": spent, "verdict": report["verdict"]}


def _mm_bd(model: Classifier) -> dict:
    with seeded(0):
        spent = seconds(lambda: largest_margin(model, 0, _TIMED_STEPS))
    return {"seconds": spent * model.classes * STEPS / _TIMED_STEPS, "verdict": "not run to the end"}


def _ours(case: Case) -> dict:
    case.load()  # lazy imports are not the scan's time
    result = untrojan.scan(case.path, case.images)
    return {"seconds": result.seconds, "verdict": result.verdict}


def peers() -> None:
    cases = fine_tuned("^timing-00[89]")
    runs = {
        name: [common.cached(f"{name}/{one.name}", lambda r=run, o=one: r(o.load()), ours=False) for one in cases]
        for name, run in (("mithridatium", _mithridatium), ("MM-BD, scaled", _mm_bd))
    }
    runs["untrojan"] = [common.cached(f"timings/peers-{case.name}", partial(_ours, case)) for case in cases]
    means = {name: mean(one["seconds"] for one in results) for name, results in runs.items()}
    rows = [
        (name, *(one["verdict"] for one in runs[name]), f"{spent:.1f} s", f"{spent / means['untrojan']:.0f}")
        for name, spent in means.items()
    ]
    common.table(("Tool", "Clean model", "Backdoored model", "Mean time", "Ratio"), rows)


if __name__ == "__main__":
    sections = {one.__name__: one for one in (release, repair, peers)}
    for section in sys.argv[1:] or sections:
        sections[section]()
