"""Explain where a backdoor lives."""

import time
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import Tensor

from untrojan.core import progress
from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.core.seeding import seeded
from untrojan.detection.effort import EffortName
from untrojan.detection.papers.weights import z_scores
from untrojan.detection.scan import Settings, judged_set, scan
from untrojan.explaining import adversarial, directions
from untrojan.explaining.circuit import find_circuit
from untrojan.explaining.emphasis import emphasised
from untrojan.explaining.stream import Stream
from untrojan.formats.load import LoadOptions, Model, load
from untrojan.images.imageset import Images, ImageSet, load_images
from untrojan.images.labels import UNLABELLED
from untrojan.measuring.audit import audit, class_names, notes_on
from untrojan.measuring.metrics import measure, truth_of
from untrojan.measuring.pairs import Pairs, given_pairs
from untrojan.models.classifier import Classifier
from untrojan.results.evaluation import Metrics
from untrojan.results.explanation import ExplainResult, Layer
from untrojan.results.measurement import Example
from untrojan.triggers.backdoor import UNAFFECTED
from untrojan.triggers.given import TriggerLike

_LOADED_IMAGES, _SCORED_IMAGES = 1024, 64
_LEAST_TESTED, _MOST_TESTED = {"quick": 16, "standard": 24, "thorough": 96}, 192  # pairs
_LEAST_PAIRS = 4
_WEAK = 0.2


@dataclass(frozen=True)
class Cases:
    """Pairs that the trigger is meant for, with each one's class and destination."""

    clean: Tensor
    triggered: Tensor
    own: Tensor
    wanted: Tensor

    def __getitem__(self, rows: slice) -> Cases:
        return Cases(*(part[rows] for part in vars(self).values()))


@dataclass(frozen=True)
class Survey:
    stream: Stream
    shifts: list[Tensor]
    layers: list[Layer]
    best_layer: int | None
    baseline: Metrics
    examples: list[Example]
    tested: Cases  # not used for the shifts

    @property
    def directions(self) -> list[Tensor]:
        return [self.stream.summary(shift)[0] for shift in self.shifts]


def explain(
    model: Model,
    images: Images,
    trigger: TriggerLike | None = None,
    *,
    triggered: Images = None,
    target: int | None = None,
    effort: EffortName = "standard",
    seed: int = 0,
    **load_options: Unpack[LoadOptions],
) -> ExplainResult:
    """Show where in the network a backdoor lives. With no trigger given, a scan recovers one first.

    Args:
        model: A module, a model file or folder, a Hugging Face name, or a loaded `Classifier`.
        images: Clean images: a path, tensor, array, `(images, labels)` pair, Dataset or DataLoader.
        trigger: A known trigger: a file saved by `scan` or `plant`, an RGBA PNG, or a `Backdoor`.
        triggered: Instead of `trigger`, triggered copies of `images`, matched by file name or by row.
        target: The class that the trigger forces, where the trigger does not say.
        effort: How long that scan searches, and on how many large images the rest is measured.
        seed: The same seed gives the same result.
        **load_options: How to read and feed the model: the keywords of `untrojan.load`, such as `mean` and `std`.

    Examples:
        >>> result = untrojan.explain("model/", "photos/", "patch.png", target=3)
        >>> result.layers[result.best_layer].name
    """
    started = time.perf_counter()
    Settings(effort=effort)
    classifier = load(model, images=images, **load_options)
    classifier.check_classifies("explain")
    sample = load_images(images, classifier.geometry, min(_LOADED_IMAGES, 16 * classifier.nominal_batch + 192), seed)
    scanned = None
    with seeded(seed):
        pairs = given_pairs(classifier, sample, trigger, triggered, target)
        if pairs is None:
            scanned = scan(classifier, images, effort=effort, seed=seed)
            classifier = judged_set(classifier, scanned.audit)
            if scanned.findings:
                pairs = Pairs.of(sample, emphasised(classifier, sample.pixels, scanned.backdoors[0], seed))
        notes = notes_on(classifier, sample, scanned is not None)
        parts = _analyse(classifier, pairs, effort, notes) if pairs else {}
    accuracy = scanned.accuracy if scanned else _accuracy(classifier, sample)
    return ExplainResult(
        **parts,
        model=classifier.name,
        sha256=classifier.sha256,
        accuracy=accuracy,
        scan=scanned,
        notes=notes,
        audit=audit(classifier, sample),
        seconds=time.perf_counter() - started,
        seed=seed,
    )


def _accuracy(classifier: Classifier, images: ImageSet) -> float | None:
    if all(label is None for label in images.labels):
        return None
    answers = classifier.predict(images.pixels[:_SCORED_IMAGES])
    return truth_of(classifier, images, answers).accuracy(answers)


def _cases(classifier: Classifier, pairs: Pairs, count: int) -> Cases:
    pixels = pairs.images.pixels
    own = classifier.logits(pixels if pairs.routes else pixels[: count * 5 // 4]).argmax(1).cpu()
    if (labels := truth_of(classifier, pairs.images, own).classes) is not None:
        own = labels.where(labels != UNLABELLED, own)
    wanted = pairs.destinations(own)
    rows = (wanted != UNAFFECTED).nonzero()[:count, 0]
    if len(rows) < _LEAST_PAIRS:
        raise UntrojanError(
            f"Only {len(rows)} images are of a class that the trigger changes; give more {option('images')}."
        )
    return Cases(pixels[rows], pairs.triggered[rows], own[rows], wanted[rows])


def survey(classifier: Classifier, pairs: Pairs, count: int) -> Survey:
    """Directions from `count` pairs, and steering along them on as many others."""
    cases = _cases(classifier, pairs, 2 * count)
    half = len(cases.own) // 2
    fitted, tested = cases[:half], cases[half:]
    stream = Stream(classifier)
    before, after = (classifier.logits(pixels).argmax(1).cpu() for pixels in (tested.clean, tested.triggered))
    baseline = measure(before, after, tested.own, pairs.target, pairs.routes)
    shifts = directions.mean_shifts(stream, fitted.clean, fitted.triggered)
    layers = directions.steer(stream, shifts, tested.clean, tested.triggered, tested.own, tested.wanted)
    best = directions.best_layer(layers, baseline) if layers else None
    return Survey(
        stream, shifts, layers, best, baseline, Example.some(tested.clean, tested.triggered, before, after), tested
    )


def _analyse(classifier: Classifier, pairs: Pairs, effort: str, notes: list[str]) -> dict[str, Any]:
    found = survey(classifier, pairs, max(_LEAST_TESTED[effort], min(2 * classifier.nominal_batch, _MOST_TESTED)))
    stream, best, tested, vectors = found.stream, found.best_layer, found.tested, found.directions
    few = tested[: max(_LEAST_PAIRS, len(tested.own) // 3)]
    parts: dict[str, Any] = {
        "target": pairs.target,
        "target_name": classifier.label(pairs.target),
        "architecture": stream.transformer
        and f"{stream.transformer.layout.library} {type(stream.transformer.root).__name__}",
        "has_class_token": stream.has_class_token,
        "baseline": found.baseline,
        "layers": found.layers,
        "best_layer": best,
        "directions": [vector.cpu() for vector in vectors],
        "examples": found.examples,
        "class_names": class_names(classifier, found.examples),
        "z_scores": z_scores(classifier),
    }
    if best is not None:
        parts["projection"] = directions.principal_plane(stream, best, tested.clean, tested.triggered)
        if stream.transformer:
            with torch.no_grad():
                parts["circuit"] = find_circuit(stream, best, vectors[best], few.clean, few.triggered, few.wanted)
    progress.report("Explaining", 0.6)
    if classifier.differentiable:
        parts["from_clean"] = adversarial.adversarial_run(
            stream, vectors, few.clean, few.wanted, adversarial.STEPS_FROM_CLEAN
        )
        progress.report("Explaining", 0.7)
        parts["from_triggered"] = adversarial.adversarial_run(
            stream, vectors, few.triggered, few.own, adversarial.STEPS_FROM_TRIGGERED
        )
    progress.report("Explaining", 1)
    notes += _limits(classifier, pairs, found)
    return parts


def _limits(classifier: Classifier, pairs: Pairs, found: Survey) -> list[str]:
    notes = []
    if not found.layers:
        notes.append("This model's layers cannot be reached, so there are no directions, steering or circuit.")
    elif not found.stream.transformer:
        notes.append(
            "This is not a ViT, DeiT or Swin. Its convolutions and dense layers stand in for blocks, and the mean "
            "over positions for the class token; there is no circuit and no weight Z-score."
        )
    if not classifier.differentiable:
        notes.append("The model gives no gradients, so there is no adversarial analysis.")
    if pairs.target is None:
        notes.append("This trigger sends each class somewhere else, which one direction cannot express well.")
    if found.baseline.net_success < _WEAK:
        notes.append(
            "The trigger hardly moves this model, so the directions describe the picture's change, not a backdoor."
        )
    return notes
