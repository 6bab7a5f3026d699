"""The self-test on clean models, beside their plain scans: python -m benchmarks.self_test [PATTERN]"""

import sys
from functools import partial

import untrojan
from benchmarks import common
from benchmarks.cases import Case, built, fine_tuned
from untrojan.core import files
from untrojan.results.scan import ScanResult


def _run(case: Case) -> dict:
    """The model is loaded first, so that neither time has a library's import in it."""
    model_files, model = sorted(case.path.iterdir()), case.load()
    before = files.sha256(*model_files)
    plain, tested = (untrojan.scan(model, case.images, self_test=wanted) for wanted in (False, True))
    unchanged = before == files.sha256(*sorted(case.path.iterdir()))
    return {"result": tested.model_dump(), "plain": plain.seconds, "unchanged": unchanged}


def main(pattern: str = "^self-test-final") -> None:
    rows, tests = [], []
    for case in (*fine_tuned(pattern), *built(pattern)):
        run = common.cached(f"self-test/{case.name}", partial(_run, case))
        result = ScanResult.model_validate(run["result"])
        times = f"{run['plain']:.0f} s", f"{result.seconds / run['plain']:.1f}"
        missed = ", ".join(one.attack for one in result.self_test if one.took_hold and not one.found)
        counts = len(result.self_test), sum(one.took_hold for one in result.self_test)
        rows.append((case.name, *counts, missed, result.verdict, *times, run["unchanged"]))
        tests += [one for one in result.self_test if one.took_hold]
    common.table(("Model", "Planted", "Took hold", "Missed", "Verdict", "Plain scan", "Times that", "Unchanged"), rows)
    print("Found, of those that took hold:", common.rate([one.found for one in tests]))


if __name__ == "__main__":
    main(*sys.argv[1:])
