"""Take a backdoor out of a model, and check that it is gone."""

import time
from collections.abc import Iterator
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
from untrojan.formats.load import LoadOptions, Model, load
from untrojan.images.imageset import Images, load_images
from untrojan.measuring.audit import audit, notes_on
from untrojan.models.classifier import Classifier
from untrojan.models.layouts import find_transformer
from untrojan.repairing.given import read_given
from untrojan.repairing.job import Job
from untrojan.repairing.refit import sites
from untrojan.results.repair import Condition, RepairResult
from untrojan.triggers.given import TriggerLike

Method = Literal["auto", "orthogonalize", "refit", "unlearn"]
_METHODS = get_args(Method)
_MOST_IMAGES = 1024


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
        triggered: Instead of `trigger`, images that carry it: any, or copies of `images` with the same names or rows.
        target: The class that the trigger forces, where the trigger does not say.
        method: "auto" is "unlearn"; "refit" is in closed form; "orthogonalize" is the Backdoor Directions edit.
        effort: How long to search and to repair: "quick", "standard" or "thorough".
        seed: The same seed gives the same result.
        **load_options: How to read and feed the model: the keywords of `untrojan.load`, such as `mean` and `std`.

    Examples:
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
        given = read_given(original, sample, trigger, triggered, target, seed)
    # On the images that `scan` itself would draw, or a finding near the threshold could be lost.
    first = scan(original, sample if isinstance(images, Iterator) else images, effort=effort, seed=seed)
    notes, original = notes_on(original, sample), judged_set(original, first.audit)
    parts: dict[str, Any] = {
        "method": None,
        "verified": False,
        "before": Condition(verdict=first.verdict, score=first.score, accuracy=first.accuracy),
    }
    if given or first.findings:
        parts = Job.of(original, sample, first, given, method, effort, seed).run()
        if first.weight_sets:
            chosen = original.origin.weight_set
            parts["weight_sets"] = {name: "repaired" if name == chosen else "left out" for name in first.weight_sets}
            notes.append(f"The weights {chosen} were repaired; the other sets are left out of the output.")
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
    if method not in ("auto", "unlearn"):
        classifier.check_classifies(option("method", method))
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
