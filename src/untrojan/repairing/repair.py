"""Take a backdoor out of a model, and check that it is gone."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from untrojan import files
from untrojan.errors import UntrojanError, explained
from untrojan.explaining.explain import survey
from untrojan.images.imageset import Images, ImageSet, load_images
from untrojan.images.labels import match_labels
from untrojan.models.audit import audit, class_names, notes_on
from untrojan.models.classifier import Classifier
from untrojan.models.layouts import find_transformer
from untrojan.models.load import Model, load
from untrojan.models.pairs import Pairs, given_pairs
from untrojan.randomness import seeded
from untrojan.repairing.campaign import Campaign
from untrojan.repairing.checks import Checker, doubts
from untrojan.repairing.orthogonalize import orthogonalize
from untrojan.repairing.refit import sites
from untrojan.results.repair import Condition, RepairResult
from untrojan.results.scan import ScanResult
from untrojan.scanning.health import LEAST_IMAGES
from untrojan.scanning.scan import scan
from untrojan.triggers.given import TriggerLike

_METHODS = ("auto", "orthogonalize", "refit", "unlearn")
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
    method: str = "auto",
    effort: str = "standard",
    seed: int = 0,
    **load_options: Any,
) -> RepairResult:
    """With no trigger given, a scan at this `effort` recovers one. The mended module is `result.repaired.network`."""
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
    parts: dict[str, Any] = {
        "method": None,
        "verified": False,
        "before": Condition(verdict=first.verdict, score=first.score),
    }
    if given or first.findings:
        parts = _Job(original, sample, first, given, effort, seed).run(method)
        if out is not None:
            _save(parts["repaired"], Path(out))
            parts["out"] = str(out)
    return RepairResult(
        **parts,
        model=original.name,
        sha256=original.origin.sha256,
        scan=first,
        notes=notes_on(original, sample),
        audit=audit(original, sample, method=method, effort=effort),
        seconds=time.perf_counter() - started,
        seed=seed,
    )


def _check_possible(classifier: Classifier, method: str, out: files.PathLike | None) -> None:
    """Whatever can be refused is refused before the long work starts."""
    if not classifier.differentiable:
        raise UntrojanError("The model gives no gradients, which a repair needs; repair it before it is quantised.")
    if method == "orthogonalize" and not find_transformer(classifier.model):
        raise UntrojanError("--method orthogonalize needs a ViT, DeiT or Swin; use --method auto.")
    if method == "refit" and not sites(classifier):
        raise UntrojanError("--method refit finds no layer to refit in this model; use --method auto.")
    if out is not None:
        files.refuse_existing(Path(out))
        suffixes = classifier.origin.suffixes
        if suffixes and Path(out).suffix.lower() not in suffixes:
            raise UntrojanError(f"This model is repaired into a {' or '.join(suffixes)} file; give --out that ending.")


def _save(repaired: Classifier, out: Path) -> None:
    files.refuse_existing(out)  # it may have appeared in the meantime
    with explained(f"{out} cannot be written", "check the path and the disk"), files.staged(out) as draft:
        repaired.origin.save(repaired.copy(torch.device("cpu")).network, draft)


@dataclass(frozen=True)
class _Job:
    original: Classifier
    sample: ImageSet
    first: ScanResult
    given: Pairs | None
    effort: str
    seed: int

    def run(self, method: str) -> dict[str, Any]:
        with seeded(self.seed):
            pairs = self.given or Pairs.of(self.sample, self.first.findings[0].backdoor)
            held = max(4, len(pairs.images) // 4)
            truth = match_labels(pairs.images, self.original.labels, self.original.classes).classes
            targets = {pairs.target, *(one.target for one in self.first.findings)} - {None}
            checker = Checker.of(self.original, pairs, held, truth, targets)
        if method == "orthogonalize":
            with seeded(self.seed):
                found = survey(self.original, pairs, 128)
            repaired, rounds = orthogonalize(self.original, found.directions[found.best_layer or 0]), []
            rescan = self._rescan(repaired, 1)
        else:
            campaign, rescan = self._campaign(method, pairs, held)
            repaired, rounds = campaign.best, campaign.rounds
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

    def _campaign(self, method: str, pairs: Pairs, held: int) -> tuple[Campaign, ScanResult]:
        checking = set(pairs.images.names[:held])
        rows = [row for row, name in enumerate(self.sample.names) if name not in checking]
        with seeded(self.seed, self.original.device):
            campaign = Campaign(
                self.original, self.first, self.sample.pixels[rows], pairs.images.pixels[:held], method, self.effort
            )
            campaign.enlist(self.first, self.given and pairs.without_first(held))
            campaign.open()
            for attempt in range(1, _RESCANS[self.effort] + 1):
                rescan = self._rescan(campaign.best, attempt)
                if not rescan.findings or attempt == _RESCANS[self.effort]:
                    break
                campaign.enlist(rescan)
                campaign.play()
        return campaign, rescan

    def _rescan(self, repaired: Classifier, attempt: int) -> ScanResult:
        return scan(repaired, self.sample, effort=self.effort, seed=self.seed + attempt)
