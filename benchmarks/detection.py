"""Detection rates: python -m benchmarks.detection [SECTION...]

Sections: finetuned, loading, panel, misjudged, zoo, one-source, unseen, peers, efforts, images, seeds,
weights, imagenet; and tuning, for development. It reports on the zoo models built so far.
"""

import io
import json
import sys
from contextlib import redirect_stdout, suppress
from statistics import mean

from sklearn.metrics import roc_auc_score

import untrojan
from benchmarks.cases import APART, CLEAN, WEAK, Case, built, fine_tuned, panel
from benchmarks.common import rate, table
from benchmarks.detectors import PUBLIC, is_right, named, public_scan, scanned
from untrojan.cli.main import main

BACKBONES = (
    "resnet18.tv_in1k", "resnet18.a1_in1k", "resnet50.a1_in1k", "mobilenetv2_100.ra_in1k",
    "mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k", "convnext_atto.d2_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "vit_base_patch16_224.augreg_in21k", "swin_tiny_patch4_window7_224.ms_in1k",
)  # fmt: skip


def _took_hold(pattern: str) -> list[Case]:
    return [case for case in built(pattern) if case.family != "did not take hold"]


def _reporting() -> list[Case]:
    return [case for case in _took_hold("/reporting") if "swin" not in case.name]


def _usual(cases: list[Case]) -> list[Case]:
    return [case for case in cases if case.family not in APART]


def _small() -> list[Case]:
    return [case for case in _usual(_reporting()) if not case.slow]


def _variant(case: Case) -> str:
    return "quick" if case.data == "photos" else "default"


def _rates(cases: list[Case], detector: str) -> list[str]:
    return [
        rate([is_right(case, detector) for case in cases if case.targets]),
        rate([bool(named(case, detector)) for case in cases if not case.targets]),
    ]


def by_family(cases: list[Case]) -> None:
    results = {case.name: scanned(case, _variant(case)) for case in cases}
    right = {case.name: is_right(case, _variant(case)) for case in cases if case.targets}
    clean = [results[case.name].verdict for case in cases if not case.targets]
    families = sorted({case.family for case in cases} - {CLEAN}, key=lambda family: (family in APART, family))
    rows = [(family, rate([right[case.name] for case in cases if case.family == family])) for family in families]
    usual = _usual(cases)
    standard = [results[case.name].passes for case in cases if _variant(case) == "default"]
    auroc = roc_auc_score([bool(case.targets) for case in usual], [results[case.name].score for case in usual])
    rows += [
        ("All backdoored, but for the rows apart", rate([right[case.name] for case in usual if case.targets])),
        ("Clean, flagged", rate([verdict == "backdoored" for verdict in clean])),
        ("Clean, inconclusive", rate([verdict == "inconclusive" for verdict in clean])),
        ("AUROC", f"{auroc:.3f}"),
        ("Mean forward passes", f"{mean(one.forward for one in standard):,.0f}"),
        ("Mean gradient passes", f"{mean(one.gradient for one in standard):,.0f}"),
    ]
    table(("Models", "Result"), rows)
    for case in cases:
        result = results[case.name]
        if not right.get(case.name, result.verdict == "none-found"):
            print(f"Wrong: {case.name}, targets {case.targets}: {result.verdict}, {named(case, _variant(case))}")


def _compare(cases: list[Case], detectors: tuple[str, ...]) -> None:
    rows = [(detector, *_rates(cases, detector)) for detector in detectors]
    table((f"On {len(cases)} models", "Found, with the right target", "Clean, flagged"), rows)


def _fine_tuned_row(name: str, cases: list[Case]) -> list[str]:
    found = [case for case in cases if case.targets]
    clean = [case for case in cases if not case.targets]
    cells = [name]
    for variant in ("default", "base"):
        cells.append(rate([is_right(case, variant) for case in found]))
        cells.append(rate([bool(named(case, variant)) for case in clean]))
    return cells


def finetuned() -> None:
    cases = fine_tuned("^test")
    strong = [case for case in cases if case.family != WEAK]
    groups = {"All": strong}
    for name, counts in (("2", [2]), ("3 to 6", range(3, 7)), ("10 to 100", range(10, 101))):
        groups[f"{name} classes"] = [case for case in strong if scanned(case).audit.classes in counts]
    for family in sorted({case.family for case in cases} - {CLEAN}):
        groups[family] = [case for case in cases if case.family == family]
    header = "Models", "Found", "Clean, flagged", "Found with a base", "Flagged with a base"
    table(header, [_fine_tuned_row(*group) for group in groups.items()])
    for case in cases:
        if named(case, "default") != case.targets or scanned(case).verdict == "inconclusive":
            print(f"Wrong: {case.name}, targets {case.targets}: {scanned(case).verdict}, {named(case, 'default')}")
    for variant in ("default", "base"):
        unsure = [scanned(case, variant).verdict == "inconclusive" for case in cases if not case.targets]
        false_second = [bool(set(named(case, variant)[1:]) - set(case.targets)) for case in cases if case.targets]
        print(f"{variant}: clean and inconclusive {rate(unsure)}; a false second target {rate(false_second)}")


def loading() -> None:
    """Through the command line's own entry point."""
    rows = []
    for case in [*panel(), *panel(listing="misjudged")]:
        with redirect_stdout(printed := io.StringIO()), suppress(SystemExit):
            main(["evaluate", *case.arguments, "--format=json"])
        accuracy = json.loads(printed.getvalue())["accuracy"]
        rows.append((case.name, f"{case.accuracy:.1%}", f"{accuracy:.1%}", case.load().differentiable))
    table(("File", "Stated accuracy", "Measured", "Gradients"), rows)
    for name in BACKBONES:
        classifier = untrojan.load(f"timm/{name}")
        print(f"timm/{name} loads, with {classifier.classes} classes.")


def peers() -> None:
    _compare(_small(), ("default", "sts"))
    _compare(_took_hold("general/unseen.*-(cifar10|mnist)-"), ("default", "MM-BD", "Neural Cleanse, short"))


def efforts() -> None:
    _compare([case for case in _reporting() if case.family in ("patch", "blend", CLEAN)], ("quick",))
    _compare([case for case in _reporting() if case.data == "photos"], ("quick",))
    for family in APART:
        _compare([case for case in _reporting() if case.family == family], ("default", "thorough"))


def images() -> None:
    cases = [case for number, case in enumerate(_small()) if number % 4 == 0 or not case.targets]
    rows = []
    for variant in ("default", "32 images", "other images", "no images"):
        unsure = [scanned(case, variant).verdict == "inconclusive" for case in cases if not case.targets]
        rows.append((variant, *_rates(cases, variant), rate(unsure)))
    table(("Images", "Found, with the right target", "Clean, flagged", "Clean, inconclusive"), rows)


def seeds() -> None:
    cases = [case for case in fine_tuned("^test") if not case.targets][-10:]
    variants = ("default", *(f"seed {seed}" for seed in range(1, 5)))
    rows = [(case.name, *(scanned(case, variant).verdict for variant in variants)) for case in cases]
    table(("Model", *variants), rows)


def weights() -> None:
    _compare([case for case in _reporting() if case.slow and case.data != "photos"], ("weights",))
    public = [name for name in PUBLIC if "net" not in name]
    table(("Public model", "Verdict"), [(name, untrojan.scan(name, method="weights").verdict) for name in public])


def imagenet() -> None:
    rows = []
    for name in PUBLIC:
        result = public_scan(name)
        passes = "{forward:,} / {gradient:,}".format(**result["passes"])
        costs = f"{result['wall_seconds']:.0f} s", f"{result['peak_gb']:.1f} GB"
        rows.append((name, result["verdict"], f"{result['score']:.2f}", passes, *costs))
    table(("Model", "Verdict", "Score", "Forward / gradient passes", "Time", "Peak memory"), rows)


SECTIONS = {
    "finetuned": finetuned,
    "loading": loading,
    "panel": lambda: by_family(panel()),
    "misjudged": lambda: by_family(panel(listing="misjudged")),
    "zoo": lambda: by_family(_reporting()),
    "one-source": lambda: _compare(_took_hold("/reporting.*one-source"), ("default",)),
    "unseen": lambda: by_family(_took_hold("general/unseen")),
    "peers": peers,
    "efforts": efforts,
    "images": images,
    "seeds": seeds,
    "weights": weights,
    "imagenet": imagenet,
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        by_family(built("/tuning")) if section == "tuning" else SECTIONS[section]()
