"""Take a backdoor out of a model, and check that it is gone."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Unpack, get_args

import torch

from untrojan.core import files
from untrojan.core.errors import UntrojanError, explained
from untrojan.core.options import option
from untrojan.core.seeding import seeded
from untrojan.detection.effort import EffortName
from untrojan.detection.health import LEAST_IMAGES
from untrojan.detection.scan import judged_set, scan
from untrojan.explaining.explain import survey
from untrojan.formats.load import LoadOptions, Model, load
from untrojan.images.imageset import Images, ImageSet, load_images
from untrojan.measuring.audit import audit, class_names, notes_on
from untrojan.measuring.pairs import Pairs, given_pairs
from untrojan.models.classifier import Classifier
from untrojan.models.layouts import find_transformer
from untrojan.repairing.checks import Checker, doubts
from untrojan.repairing.loop import RepairLoop
from untrojan.repairing.orthogonalize import orthogonalize
from untrojan.repairing.refit import sites
from untrojan.results.repair import Condition, RepairResult
from untrojan.results.scan import ScanResult
from untrojan.triggers.given import TriggerLike

Method = Literal["auto", "orthogonalize", "refit", "unlearn"]
_METHODS = get_args(Method)
_MOST_IMAGES = 1024
_RESCANS = {"quick": 2, "standard": 2, "thorough": 4}


def repair(
    model: Model,
    images: Images,
    out: files.PathLike | None = None,
    trigger: TriggerLike | None = None,
    *,
    triggered: Images = None,
    target: int | None = None,
    method: Method = "auto",
    effort: EffortName = "standard",
    seed: int = 0,
    **load_options: Unpack[LoadOptions],
) -> RepairResult:
    """Take a backdoor out of the weights, and check that it is gone. The model given is not changed.

    Args:
        model: A module, a model file or folder, a Hugging Face name, or a loaded `Classifier`.
        images: Clean images: a path, tensor, array, `(images, labels)` pair, Dataset or DataLoader.
        out: Where to write the repaired model. It must not exist yet.
        trigger: A known trigger: a file saved by `scan` or `plant`, an RGBA PNG, or a `Backdoor`.
        triggered: Instead of `trigger`, triggered copies of `images`, matched by file name or by row.
        target: The class that the trigger forces, where the trigger does not say.
        method: "auto" keeps the best of "refit" and "unlearn"; "orthogonalize" is the Backdoor Directions edit.
        effort: How long to search and to repair: "quick", "standard" or "thorough".
        seed: The same seed gives the same result.
        **load_options: How to read and feed the model: the keywords of `untrojan.load`, such as `mean` and `std`.

    Example:
        >>> result = untrojan.repair("model/", "photos/", "repaired/")
        >>> result.verified, result.repaired.network
    """
    started = time.perf_counter()
    if method not in _METHODS:
        raise UntrojanError(f"There is no method called {method}; choose one of {', '.join(_METHODS)}.")
    original = load(model, images=images, **load_options)
    _check_possible(original, method, out)
    sample = load_images(images, original.geometry, _MOST_IMAGES, seed)
    if len(sample) < LEAST_IMAGES:
        raise UntrojanError(f"{len(sample)} images are too few to repair with; give a few hundred.")
    with seeded(seed):
        given = given_pairs(original, sample, trigger, triggered, target)
    first = scan(original, sample, effort=effort, seed=seed)
    notes, original = notes_on(original, sample), judged_set(original, first)
    parts: dict[str, Any] = {
        "method": None,
        "verified": False,
        "before": Condition(verdict=first.verdict, score=first.score, accuracy=first.accuracy),
    }
    if given or first.findings:
        parts = _Job(original, sample, first, given, effort, seed).run(method)
        if first.weight_sets:
            notes.append(
                f"The weights {original.origin.weight_set} were repaired; the other sets are left out of the output."
            )
        if out is not None:
            _save(parts["repaired"], Path(out))
            parts["out"] = str(out)
    return RepairResult(
        **parts,
        model=original.name,
        sha256=original.sha256,
        scan=first,
        notes=notes,
        audit=audit(original, sample, method=method, effort=effort),
        seconds=time.perf_counter() - started,
        seed=seed,
    )


def _check_possible(classifier: Classifier, method: str, out: files.PathLike | None) -> None:
    """Whatever can be refused is refused before the long work starts."""
    if not classifier.differentiable:
        raise UntrojanError("The model gives no gradients, which a repair needs; repair it before it is quantised.")
    if method == "orthogonalize" and not find_transformer(classifier.model):
        raise UntrojanError(
            f"{option('method', 'orthogonalize')} needs a ViT, DeiT or Swin; use {option('method', 'auto')}."
        )
    if method == "refit" and not sites(classifier):
        raise UntrojanError(
            f"{option('method', 'refit')} finds no layer to refit in this model; use {option('method', 'auto')}."
        )
    if out is not None:
        files.refuse_existing(Path(out))
        suffixes = classifier.origin.suffixes
        if suffixes and Path(out).suffix.lower() not in suffixes:
            raise UntrojanError(
                f"This model is repaired into a {' or '.join(suffixes)} file; give {option('out')} that ending."
            )


def _save(repaired: Classifier, out: Path) -> None:
    files.refuse_existing(out)  # it may have appeared in the meantime
    with explained(f"{out} cannot be written", "check the path and the disk"), files.staged(out) as draft:
        repaired.origin.save(repaired.to(torch.device("cpu")).network, draft)


@dataclass(frozen=True)
class _Job:
    original: Classifier
    sample: ImageSet
    first: ScanResult
    given: Pairs | None
    effort: EffortName
    seed: int

    def run(self, method: str) -> dict[str, Any]:
        with seeded(self.seed):
            pairs = self.given or Pairs.of(self.sample, self.first.backdoors[0])
            held = max(4, len(pairs.images) // 4)
            targets = {pairs.target, *(one.target for one in self.first.findings)} - {None}
            checker = Checker.of(self.original, pairs, held, targets)
        if method == "orthogonalize":
            with seeded(self.seed):
                found = survey(self.original, pairs.without_first(held), 128)
            repaired, rounds = orthogonalize(self.original, found.directions[found.best_layer or 0]), []
            rescan = self._rescan(repaired, 1)
        else:
            loop, rescan = self._loop(method, pairs, held)
            repaired, rounds = loop.best, loop.rounds
            method = "+".join(dict.fromkeys(one.method for one in rounds if one.kept))
        before, after = checker.condition(self.original, self.first), checker.condition(repaired, rescan)
        examples = checker.examples(self.original, repaired)
        return {
            "method": method,
            "verified": not (reasons := doubts(before, after, held, checker.unsteady)),
            "doubts": reasons,
            "before": before,
            "after": after,
            "rounds": rounds,
            "rescan": rescan,
            "repaired": repaired,
            "examples": examples,
            "class_names": class_names(self.original, examples),
        }

    def _loop(self, method: str, pairs: Pairs, held: int) -> tuple[RepairLoop, ScanResult]:
        checking = set(pairs.images.names[:held])
        rows = [row for row, name in enumerate(self.sample.names) if name not in checking]
        with seeded(self.seed, self.original.device):
            loop = RepairLoop(
                self.original, self.first, self.sample.pixels[rows], pairs.images.pixels[:held], method, self.effort
            )
            loop.add_findings(self.first, self.given and pairs.without_first(held))
            loop.run()
            for attempt in range(1, _RESCANS[self.effort] + 1):
                rescan = self._rescan(loop.best, attempt)
                if not rescan.findings or attempt == _RESCANS[self.effort]:
                    break
                loop.add_findings(rescan)
                loop.run_round()
        return loop, rescan

    def _rescan(self, repaired: Classifier, attempt: int) -> ScanResult:
        return scan(repaired, self.sample, effort=self.effort, seed=self.seed + attempt)
