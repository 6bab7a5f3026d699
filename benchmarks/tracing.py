"""Tracing: python -m benchmarks.tracing [SECTION...] [--only PATTERN]

Sections: families, clean, peers, missed, retrain, speed. The peers need `adversarial-robustness-toolbox`.
"""

import argparse
import random
import re
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from torchvision.transforms.v2.functional import to_pil_image

import untrojan
from benchmarks import common, piles
from benchmarks.baselines import filters
from benchmarks.cases import WEAK, Case, built, fine_tuned
from benchmarks.detectors import is_right
from benchmarks.finetuned.recipes import recipes
from benchmarks.finetuned.training import train
from benchmarks.timings import seconds
from untrojan.core.seeding import seeded
from untrojan.images.imageset import decode_entries
from untrojan.images.piles import read_pile

# The models that no part of the trace was tuned on.
_FINE_TUNED, _SMALL = "^test|^objects-test|^trace-test-0(1[6-9]|2)", "^trace-test/"
_RETRAINED = "^objects-test-000|^test-more-00[23]"
_USUAL_RATE, _FALSE_ALARMS = 0.04, 0.005
_MANY = (2000, 20_000)
_STRIPPED = 20, 100  # triggered and clean images


def _traced(case: Case, rate: float, trusted: bool = True) -> dict[str, int]:
    def compute() -> dict[str, int]:
        pile = piles.pile(case, model := case.load(), rate)
        flags = untrojan.trace(model, pile.pixels, pile.trusted if trusted else None).suspects.flags
        return _counts(flags, pile.triggered)

    return common.cached(f"trace/{case.name}-{rate}-{trusted}", compute)


def _counts(flags: torch.Tensor, triggered: torch.Tensor) -> dict[str, int]:
    parts = {"hits": flags & triggered, "triggered": triggered, "false": flags & ~triggered, "clean": ~triggered}
    return {name: int(part.sum()) for name, part in parts.items()}


def _cell(runs: list[dict[str, int]]) -> str:
    total = {name: sum(run[name] for run in runs) for name in runs[0]}
    return f"{total['hits'] / total['triggered']:.0%} / {total['false'] / total['clean']:.2%}"


def families(cases: list[Case]) -> None:
    groups = defaultdict(list)
    for case in (case for case in cases if case.targets):
        for name in (f"{'Fine-tuned' if case.backbone else 'Small'}: {case.family}", "All"):
            groups[name].append(case)
    rows = [
        (
            f"{name} ({len(chosen)})",
            *(_cell([_traced(case, rate) for case in chosen]) for rate in piles.RATES),
            _cell([_traced(case, rate) for case in chosen for rate in piles.RATES]),
            _cell([_traced(case, _USUAL_RATE, trusted=False) for case in chosen]),
        )
        for name, chosen in sorted(groups.items())
    ]
    common.table(("Models", *(f"{rate:.0%}" for rate in piles.RATES), "All rates", "4%, no trusted images"), rows)


def clean(cases: list[Case]) -> None:
    flagged = {case.name: _traced(case, 0)["false"] for case in cases if not case.targets}
    print(
        f"Of {len(flagged)} clean models, these get flags:", {name: count for name, count in flagged.items() if count}
    )


def _by_peers(case: Case) -> dict[str, dict[str, int]]:
    """Each threshold is set with the truth, at the rate of false alarms that we allow ourselves."""
    pile = piles.pile(case, model := case.load(), _USUAL_RATE)
    logits, features = model.pooled(pile.pixels)
    rows = (logits.argmax(1) == case.targets[0]).nonzero()[:, 0]
    scores = torch.full((len(logits),), -1.0).index_put((rows,), filters.spectral_signatures(features["last"][rows]))
    clustered = torch.zeros_like(pile.triggered).index_put(
        (rows,), filters.activation_clustering(features["last"][rows])
    )
    some = torch.cat(
        [one.nonzero()[:count, 0] for one, count in zip((pile.triggered, ~pile.triggered), _STRIPPED, strict=True)]
    )
    with seeded(0):
        stripped = filters.strip(model, pile.pixels[some], pile.trusted)

    def thresholded(scores: torch.Tensor, triggered: torch.Tensor) -> dict[str, int]:
        return _counts(scores > scores[~triggered].quantile(1 - _FALSE_ALARMS, interpolation="lower"), triggered)

    return {
        "Spectral signatures": thresholded(scores, pile.triggered),
        "Activation clustering": _counts(clustered, pile.triggered),
        "STRIP": thresholded(stripped, pile.triggered[some]),
    }


def peers(cases: list[Case]) -> None:
    cases = [case for case in cases if case.targets]
    runs = [common.cached(f"filters/{case.name}", partial(_by_peers, case), ours=False) for case in cases]
    rows = [(name, _cell([run[name] for run in runs])) for name in runs[0]]
    common.table(("Tool", "Flagged"), [("untrojan", _cell([_traced(case, _USUAL_RATE) for case in cases])), *rows])


def missed(cases: list[Case]) -> None:
    cases = [*cases, *(case for case in fine_tuned("^objects-more") if case.family != WEAK)]
    chosen = [case for case in cases if case.targets and case.backbone and not is_right(case, "default")]
    rows = [(case.name, _cell([_traced(case, _USUAL_RATE)])) for case in chosen]
    common.table(("Missed by the scan", "Flagged"), rows)


def retrain(_: list[Case]) -> None:
    """On the model's own training set, a fifth of which is poisoned."""
    rows = []
    for case in fine_tuned(_RETRAINED):
        (recipe,), model = recipes(f"^{case.name}$"), case.load()
        trusted = piles.pile(case, model, 0).trusted

        def unflagged(pixels: torch.Tensor, model: untrojan.Classifier = model, trusted: torch.Tensor = trusted):
            return ~untrojan.trace(model, pixels, trusted).suspects.flags

        again = recipe.model_copy(update={"name": f"{recipe.name}-{common.results_folder().name}"})
        if not again.folder.exists():
            train(again, unflagged)
        both = recipe.truth, again.truth
        rows.append((case.name, *(f"{one[key]:.1%}" for key in ("attack_success", "accuracy") for one in both)))
    common.table(("Model", "Success before", "After", "Accuracy before", "After"), rows)


def _speed(case: Case) -> dict:
    """On CIFAR-10's training images, at the model's size, as the only set here that has so many."""
    model, found = case.load(), {}
    pile, (backdoor,) = piles.pile(case, model, _USUAL_RATE), case.backdoors(model)
    with tempfile.TemporaryDirectory() as home, seeded(0):
        folder = Path(home)
        entries = read_pile(common.images_path("cifar10", "train")).shards(_MANY[-1])
        for number, entry in enumerate(
            random.Random(0).sample([one for part in entries for one in part], _MANY[-1]), 1
        ):
            image = model.geometry.fit(entry.read(None))[None]
            image = image if number % round(1 / _USUAL_RATE) else backdoor.trigger(image)
            to_pil_image(image[0]).save(folder / f"{number}.png", compress_level=1)
            if number in _MANY:
                run = common.fresh_process("trace", case.path, "--suspects", folder)
                found[str(number)] = {key: run[key] for key in ("seconds", "peak_gb", "findings")}

        def infer() -> None:
            plain = case.load()
            for entries in read_pile(folder).shards(plain.batch):
                plain(decode_entries(entries, plain.geometry).pixels)

        guard, batch = untrojan.Guard(model, untrojan.trace(model, pile.pixels)), pile.pixels[:32]
        timings = [[seconds(partial(one, batch)) for one in (model, guard)] for _ in range(40)]
        plain, guarded = torch.tensor(timings).median(0).values.tolist()
        return found | {"inference": seconds(infer), "guard": guarded / plain}


def speed(_: list[Case]) -> None:
    for case in (*built("^trace/.*resnet-cifar10-pixels"), *fine_tuned("^trace-final-010")):
        print(case.name, common.cached(f"timings/trace-{case.name}", partial(_speed, case)), flush=True)


def main() -> None:
    sections = {one.__name__: one for one in (families, clean, peers, missed, retrain, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections))
    parser.add_argument("--only", default="", metavar="PATTERN")
    arguments, every = parser.parse_args(), [*fine_tuned(_FINE_TUNED), *built(_SMALL)]
    cases = [
        one
        for one in every
        if one.family not in (WEAK, "did not take hold")
        and piles.fills_one(one)
        and re.search(arguments.only, one.name)
    ]
    for name in arguments.sections:
        sections[name](cases)


if __name__ == "__main__":
    main()
