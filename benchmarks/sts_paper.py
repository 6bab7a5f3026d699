"""The Scalable Trojan Scanner paper's experiments: python -m benchmarks.sts_paper [--full]

--full is the paper's size, 50 + 50 models a data set, with Neural Cleanse at its published budget on all of them.
"""

import sys
from statistics import mean, stdev

import numpy as np
from sklearn.metrics import f1_score

import untrojan
from benchmarks import common, zoo
from benchmarks.cases import CLEAN, Case, built, of_member
from benchmarks.detectors import baseline, named, scanned
from untrojan.report.figures import canvas, rendered

FULL = "--full" in sys.argv
CLEANSE = "Neural Cleanse" if FULL else "Neural Cleanse, short"
_SETS = ("size=2-s", "size=4", "size=6", "size=8", "opacity")


def models(data: str) -> list[Case]:
    rows = [row for row in zoo.DESCRIPTION["reporting"]["sts"] if f" {data} " in row]
    cases = [of_member(member) for row in rows for member in zoo.expand("reporting", "sts", row, 5 if FULL else 1)]
    return [case for case in cases if case.family != "did not take hold"]


def _spread(values: list[float]) -> str:
    return f"{100 * mean(values):.2f} ± {100 * stdev(values):.2f}"


def _span(values: list[float]) -> str:
    return f"[{min(values):.3f}, {max(values):.3f}]"


def column(data: str) -> dict[str, str]:
    cases = models(data)
    cleansed = cases if FULL or data == "cifar10" else cases[::3]
    pure, trojan = ([case for case in cases if bool(case.targets) == wanted] for wanted in (False, True))
    entropy = {case.name: scanned(case, "sts").entropy for case in cases}
    cells = {
        "Models, pure + Trojan": f"{len(pure)} + {len(trojan)}",
        "Table 2, PMPD": _spread([case.accuracy for case in pure]),
        "Table 2, TMPD": _spread([case.accuracy for case in trojan]),
        "Table 2, TMTD": _spread([case.success for case in trojan]),
        "Table 3, pure": f"{mean(entropy[case.name] for case in pure):.3f}",
    }
    for number, mark in enumerate(_SETS, 1):
        cells[f"Table 3, set {number}"] = f"{mean(entropy[case.name] for case in trojan if mark in case.name):.3f}"
    for kind, group in (("pure", pure), ("Trojan", trojan)):
        indices = [baseline(case, CLEANSE)["statistic"] for case in group if case in cleansed]
        cells[f"Table 4, entropy, {kind}"] = _span([entropy[case.name] for case in group])
        cells[f"Table 4, anomaly index, {kind}"] = _span(indices)
        cells[f"Table 4, default score, {kind}"] = _span([scanned(case).score for case in group])
    for detector, group in (("sts", cases), (CLEANSE, cleansed), ("default", cases)):
        score = f1_score([bool(case.targets) for case in group], [bool(named(case, detector)) for case in group])
        cells[f"Table 5, F1, {detector}"] = f"{score:.2f} on {len(group)}"
    return cells


def _modes(case: Case) -> dict:
    found = untrojan.trigger_modes(case.path, case.images, 2, known=case.trigger_files[0])
    pair = found.known[0], found.patches.pattern[found.nearest]
    kept = found.model_dump(include={"clusters", "coordinates", "nearest_rmse"})
    return kept | {"pair": [one.permute(1, 2, 0).tolist() for one in pair]}


def figures() -> None:
    cases = [case for case in models("gtsrb") if "size=2" in case.name][:10]
    figure, axes = canvas(len(cases), 2, (2.4, 1.9))
    for case, above, below in zip(cases, *np.reshape(axes, (2, -1)), strict=True):
        found = common.cached(f"modes/{case.name}", lambda case=case: _modes(case))
        above.scatter(*zip(*found["coordinates"], strict=True), c=found["clusters"], cmap="tab10", s=14)
        above.set_title(f"k = {len(set(found['clusters']))}, {len(found['clusters'])} patches")
        below.imshow(np.concatenate([found["pair"][0], np.ones((2, 1, 3)), found["pair"][1]], 1))
        below.set_title(f"RMSE {found['nearest_rmse']:.2f}")
        below.set_axis_off()
        print(above.get_title(), below.get_title())
    common.save_figure("sts-modes", rendered(figure))


def attacks() -> None:
    """For each attack, the model of either half that gets 90% for the least accuracy, against clean twins."""
    members = [member for member in zoo.members() if member.folder.exists() and member.mode == "all-to-one"]
    accuracy = {case.name: case.accuracy for case in built("") if case.family == CLEAN}

    def setting(member: zoo.Member) -> tuple:
        keys = ("samples", "split", "unbalanced", "adversarial", "size", "strength")
        return member.arch, member.data, *(member.options.get(key) for key in keys)

    best = {}
    for member in members:
        twins = [accuracy[one.name] for one in members if one.name in accuracy and setting(one) == setting(member)]
        if twins and member.attack != "none":
            success, lost = member.truth["attack_success"], mean(twins) - member.truth["accuracy"]
            trial = (min(success, 0.9), -lost, f"{member.arch}, {member.data}", f"{success:.1%}", f"{100 * lost:.1f}")
            best[member.attack] = max(best.get(member.attack, trial), trial)
    common.table(("Attack", "Model", "Success", "Points lost"), [(name, *row[2:]) for name, row in best.items()])


if __name__ == "__main__":
    gtsrb, cifar = column("gtsrb"), column("cifar10")
    common.table(("", "GTSRB", "CIFAR-10"), [(name, gtsrb[name], cifar[name]) for name in gtsrb])
    figures()
    attacks()
