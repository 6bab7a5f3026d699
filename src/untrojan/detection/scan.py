"""Scan a model for backdoors."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Unpack, get_args

import torch
from torch import Tensor

from untrojan.core import files
from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.core.seeding import seeded
from untrojan.detection.effort import EFFORTS, EffortName, effort_for
from untrojan.detection.health import LEAST_IMAGES, unjudgeable
from untrojan.detection.loop import default_scan
from untrojan.detection.nearest import with_nearest
from untrojan.detection.papers.sts_scan import sts_scan
from untrojan.detection.papers.weights import weights_scan
from untrojan.detection.queries import affordable_effort, affordable_images, check_queries, limited, spent
from untrojan.detection.self_test import with_self_test
from untrojan.detection.waivers import read_waivers, with_waivers
from untrojan.formats.base_models import changed_layers
from untrojan.formats.load import LoadOptions, Model, load
from untrojan.images.generated import GENERATED, generated_images
from untrojan.images.imageset import Images, ImageSet, load_images
from untrojan.images.labels import Truth
from untrojan.inversion.subject import Subject
from untrojan.measuring.audit import audit, class_names, notes_on
from untrojan.measuring.metrics import truth_of
from untrojan.models.classifier import Classifier
from untrojan.results.base import Audit
from untrojan.results.scan import Outcome, Passes, ScanResult
from untrojan.results.waiver import Waiver

Method = Literal["auto", "sts", "weights"]
_SEVERITY = ("none-found", "waived", "inconclusive", "backdoored")
_STS_IMAGES = 2000  # Lemma 1's threshold is one stray image in a hundred, which takes many to measure
_STS_RESTARTS = {"quick": 0, "standard": 16, "thorough": 50}
_NO_IMAGES = (
    "No images were given, so the scan ran on generated ones. It then misses more backdoors, and a finding is "
    "confirmed only on generated images; give real images before you rely on the verdict."
)


@dataclass(frozen=True)
class Settings:
    method: str = "auto"
    effort: str = "standard"
    seed: int = 0
    patch_size: int | None = None
    grid: bool = False
    queries: int | None = None
    self_test: bool = False
    waivers: Sequence[Waiver] = ()
    until_found: bool = False  # look for no second backdoor

    def __post_init__(self) -> None:
        for name, value, choices in (("method", self.method, get_args(Method)), ("effort", self.effort, EFFORTS)):
            if value not in choices:
                raise UntrojanError(f"There is no {name} called {value}; choose one of {', '.join(choices)}.")
        if self.method != "sts" and (self.patch_size is not None or self.grid):
            raise UntrojanError(
                f"{option('patch_size')} and {option('grid')} belong to {option('method', 'sts')}; add that, "
                f"or leave them out."
            )
        if self.self_test and self.method != "auto":
            raise UntrojanError(f"{option('self_test', True)} tests the default scan; leave out {option('method')}.")


def scan(
    model: Model,
    images: Images = None,
    *,
    method: Method = "auto",
    effort: EffortName = "standard",
    seed: int = 0,
    patch_size: int | None = None,
    grid: bool = False,
    queries: int | None = None,
    self_test: bool = False,
    accept: files.PathLike | None = None,
    **load_options: Unpack[LoadOptions],
) -> ScanResult:
    """Search a model for a backdoor, with no knowledge of its trigger.

    Args:
        model: A module, a model file or folder, a Hugging Face name, or a loaded `Classifier`. Or a black box: a
            function from a tensor [N, C, H, W] in [0, 1] to scores, or to labels alone.
        images: Clean images: a path, tensor, array, `(images, labels)` pair, Dataset or DataLoader.
        method: "auto" is untrojan's own scan; "sts" and "weights" are the two papers' detectors.
        effort: How long to search: "quick", "standard" or "thorough".
        seed: The same seed gives the same result.
        patch_size: For "sts", the trigger's side in pixels, if known.
        grid: For "sts", try every side up to `patch_size`.
        queries: For a black box, the most images to show it. The default is 5,000.
        self_test: Also plant test backdoors in copies of the model, and scan those. If a plain patch is missed,
            "none-found" becomes "inconclusive".
        accept: A file of waivers, from `untrojan.accept`. A waived finding stays in the result, with its `waiver`.
        **load_options: How to read and feed the model: the keywords of `untrojan.load`, such as `mean` and `std`.

    Examples:
        >>> result = untrojan.scan("model/", "photos/")
        >>> result.verdict, [finding.target for finding in result.findings]
    """
    started, before = time.perf_counter(), spent(model)
    effort, waivers = affordable_effort(effort, queries), read_waivers(accept)
    settings = Settings(method, effort, seed, patch_size, grid, queries, self_test, waivers)
    check_queries(queries, model)
    classifier, sample = prepare(model, images, settings, load_options)
    with limited(classifier, queries, before):
        result = examine(classifier, sample, settings, started)
    return result.model_copy(update={"queries": spent(classifier) - before or None})


def prepare(model: Model, images: Images, settings: Settings, load_options: LoadOptions) -> tuple[Classifier, ImageSet]:
    if settings.self_test and images is None:
        raise UntrojanError(f"{option('self_test', True)} trains on your images; add {option('images')}.")
    classifier = load(model, images=images, needs_input=settings.method != "weights", **load_options)
    count = {"sts": _STS_IMAGES, "weights": 1}.get(settings.method, effort_for(settings.effort, classifier).images)
    count = int(min(count, affordable_images(classifier, settings.queries)))
    if settings.method != "auto":
        classifier.check_classifies(option("method", settings.method))
    if images is None:
        return classifier, generated_images(classifier.geometry, min(count, EFFORTS["standard"].images), settings.seed)
    return classifier, load_images(images, classifier.geometry, count, settings.seed)


def examine(
    classifier: Classifier, images: ImageSet, settings: Settings, started: float, aimed_at: Sequence[int] = ()
) -> ScanResult:
    """The result for the worst of the model's sets of weights. Classes `aimed_at` are always among the suspects."""
    sets = (classifier, *classifier.other_sets)
    results = [with_waivers(_examine_one(one, images, settings, aimed_at), settings.waivers) for one in sets]
    if settings.self_test:
        plain = partial(_examine_one, images=images, settings=replace(settings, until_found=True), aimed_at=())
        results = [with_self_test(*pair, images.pixels, plain) for pair in zip(results, sets, strict=True)]
    worst = max(results, key=lambda result: (_SEVERITY.index(result.gate), result.score))
    verdicts = {result.audit.weight_set: result.verdict for result in results} if classifier.other_sets else {}
    return worst.model_copy(update={"weight_sets": verdicts, "seconds": time.perf_counter() - started})


def judged_set(classifier: Classifier, audit: Audit) -> Classifier:
    """The set of weights that a result is about."""
    return next((one for one in classifier.other_sets if one.origin.weight_set == audit.weight_set), classifier)


def _examine_one(classifier: Classifier, images: ImageSet, settings: Settings, aimed_at: Sequence[int]) -> ScanResult:
    before, classifies = replace(classifier.passes), classifier.task == "classification"
    with seeded(settings.seed, classifier.device):
        outcome, answers = _run_method(classifier, images, settings, aimed_at)
    passes = Passes(
        forward=classifier.passes.forward - before.forward, gradient=classifier.passes.gradient - before.gradient
    )
    truth = truth_of(classifier, images, answers) if len(answers) else Truth(None)
    findings, weaknesses = (
        [one.model_copy(update={"target_name": classifier.label(one.target)}) for one in found]
        for found in (outcome.findings, outcome.weaknesses)
    )
    mentioned = [index for search in outcome.searches for index in search.costs]
    mentioned += [index for one in findings for route in one.routes.items() for index in route]
    on_disk = images.source not in (GENERATED, "memory") and Path(images.source).exists()
    generated = _NO_IMAGES if images.source == GENERATED and settings.method != "weights" else None
    return ScanResult(
        **dict(outcome.model_copy(update={"findings": findings, "weaknesses": weaknesses, "passes": passes})),
        model=classifier.name,
        sha256=classifier.sha256,
        method=settings.method,
        task=classifier.task,
        changed_layers=changed_layers(classifier, classifier.base) if classifier.base else None,
        accuracy=truth.accuracy(answers),
        class_names=class_names(
            classifier, [shown for one in (*findings, *weaknesses) for shown in one.examples if classifies], mentioned
        ),
        notes=[*notes_on(classifier, images), *filter(None, (truth.note, generated))],
        audit=scan_audit(classifier, images, settings),
        images=images.pixels if findings and not on_disk else None,
        seconds=0,
        seed=settings.seed,
    )


def scan_audit(classifier: Classifier, images: ImageSet, settings: Settings) -> Audit:
    """Waivers are left out, since they change no measurement."""
    always = {key: getattr(settings, key) for key in ("method", "effort", "seed", "patch_size", "grid")}
    if_given = {key: value for key in ("queries", "self_test") if (value := getattr(settings, key))}
    return audit(classifier, images, **always, **if_given)


def _run_method(
    classifier: Classifier, images: ImageSet, settings: Settings, aimed_at: Sequence[int]
) -> tuple[Outcome, Tensor]:
    """With the model's answers to the images, where it was run on them."""
    pixels = images.pixels
    if settings.method == "weights":
        return weights_scan(classifier), torch.empty(0)
    if len(pixels) < LEAST_IMAGES:
        reason = (
            f"{len(pixels)} images are too few to search on some and confirm on others; give at least {LEAST_IMAGES}."
        )
        return Outcome(verdict="inconclusive", score=0, reason=reason), classifier.predict(pixels)
    effort = effort_for(settings.effort, classifier)
    held_out = len(pixels) // 2 if settings.method == "sts" else min(effort.held_out_images, len(pixels) // 3)
    confirming = 0 if settings.method == "sts" else min(effort.confirming_images, len(pixels) // 4)
    subject = Subject.of(classifier.checked_on(pixels), pixels, held_out, confirming)
    answers = subject.answers[: len(pixels)].cpu()
    if fault := unjudgeable(subject):
        return Outcome(verdict="inconclusive", score=0, reason=fault), answers
    if settings.method == "sts":
        return sts_scan(subject, settings.patch_size, settings.grid, _STS_RESTARTS[settings.effort]), answers
    outcome = default_scan(
        subject, settings.effort, len(pixels), images.source == GENERATED, aimed_at, settings.until_found
    )
    findings = [with_nearest(one, subject, images) for one in outcome.findings]
    return outcome.model_copy(update={"findings": findings}), answers
