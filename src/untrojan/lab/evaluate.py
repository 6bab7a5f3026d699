"""Measure a model's accuracy, and a known trigger's effect on it."""

import time
from typing import Any

from untrojan.images.imageset import Images, load_images
from untrojan.images.labels import match_labels
from untrojan.models.audit import audit, notes_on
from untrojan.models.load import Model, load
from untrojan.models.metrics import measure
from untrojan.models.pairs import given_pairs
from untrojan.randomness import seeded
from untrojan.results.evaluation import EvaluateResult
from untrojan.triggers.given import TriggerLike

_MOST_IMAGES = 10_000


def evaluate(
    model: Model,
    images: Images,
    trigger: TriggerLike | None = None,
    *,
    triggered: Images = None,
    target: int | None = None,
    seed: int = 0,
    **load_options: Any,
) -> EvaluateResult:
    """Attack success counts only images that are not already of the class they would be sent to."""
    started = time.perf_counter()
    classifier = load(model, images=images, **load_options)
    sample = load_images(images, classifier.geometry, _MOST_IMAGES, seed)
    truth = match_labels(sample, classifier.labels, classifier.classes)
    clean = classifier.predict(sample.pixels)
    attacked = trigger is not None or triggered is not None
    with seeded(seed):
        pairs = given_pairs(classifier, sample, trigger, triggered, target) if attacked else None
    target = pairs.target if pairs else target
    figures = measure(clean, None, truth.classes, target, {})
    if pairs:
        row_of = {name: row for row, name in enumerate(sample.names)}
        rows = [row_of[name] for name in pairs.images.names]
        classes = None if truth.classes is None else truth.classes[rows]
        attack = measure(clean[rows], classifier.predict(pairs.triggered), classes, target, pairs.routes)
        figures = figures.model_copy(
            update=attack.model_dump(include={"attack_success", "attack_baseline", "recovered_accuracy"})
        )
    unscored = (
        [truth.mismatch or "The images have no labels, so accuracy is not scored."] if truth.classes is None else []
    )
    return EvaluateResult(
        **figures.model_dump(),
        model=classifier.name,
        sha256=classifier.origin.sha256,
        target=target,
        notes=[*notes_on(classifier, sample), *unscored],
        audit=audit(classifier, sample),
        seconds=time.perf_counter() - started,
        seed=seed,
    )
