"""Measure a model's accuracy, and a known trigger's effect on it."""

import time
from dataclasses import replace
from typing import Unpack

from untrojan.core.seeding import seeded
from untrojan.formats.load import LoadOptions, Model, load
from untrojan.images.imageset import Images, load_images
from untrojan.inversion.views import View
from untrojan.measuring.audit import audit, notes_on
from untrojan.measuring.metrics import measure, truth_of
from untrojan.measuring.pairs import given_pairs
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
    **load_options: Unpack[LoadOptions],
) -> EvaluateResult:
    """Measure a model's accuracy, and a known trigger's success on images that are not of its target class.

    Args:
        model: A module, a model file or folder, a Hugging Face name, or a loaded `Classifier`.
        images: Clean images: a path, tensor, array, `(images, labels)` pair, Dataset or DataLoader.
        trigger: A known trigger: a file saved by `scan` or `plant`, an RGBA PNG, or a `Backdoor`.
        triggered: Instead of `trigger`, triggered copies of `images`, matched by file name or by row.
        target: The class that the trigger forces, where the trigger does not say.
        seed: The same seed gives the same result.
        **load_options: How to read and feed the model: the keywords of `untrojan.load`, such as `mean` and `std`.

    Examples:
        >>> untrojan.evaluate("model/", "photos/", "trigger.safetensors").attack_success
    """
    started = time.perf_counter()
    classifier = load(model, images=images, **load_options)
    sample = load_images(images, classifier.geometry, _MOST_IMAGES, seed)
    attacked = trigger is not None or triggered is not None
    with seeded(seed):
        pairs = given_pairs(classifier, sample, trigger, triggered, target) if attacked else None
    target, viewed = pairs.target if pairs else target, classifier
    if pairs and pairs.backdoor:
        view = View.of(classifier, [pairs.backdoor], sample.pixels)
        viewed, pairs = view.classifier, replace(pairs, target=view.aimed([pairs.backdoor])[0].target)
    viewed.check_classifies("evaluate without a trigger")
    clean = viewed.predict(sample.pixels)
    truth = truth_of(viewed, sample, clean)
    figures = measure(clean, None, truth.classes, target, {})
    if pairs:
        row_of = {name: row for row, name in enumerate(sample.names)}
        rows = [row_of[name] for name in pairs.images.names]
        classes = None if truth.classes is None else truth.classes[rows]
        attack = measure(clean[rows], viewed.predict(pairs.triggered), classes, pairs.target, pairs.routes)
        figures = figures.model_copy(
            update=attack.model_dump(include={"attack_success", "attack_baseline", "recovered_accuracy"})
        )
    unscored = (
        "The images have no labels, so accuracy is not scored."
        if truth.classes is None and viewed is classifier
        else None
    )
    return EvaluateResult(
        **figures.model_dump(),
        model=classifier.name,
        sha256=classifier.sha256,
        target=target,
        notes=[*notes_on(classifier, sample, scanned=False), *filter(None, [truth.note or unscored])],
        audit=audit(classifier, sample),
        seconds=time.perf_counter() - started,
        seed=seed,
    )
