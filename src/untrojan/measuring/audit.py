"""The record of exactly what was run on what."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from untrojan.images.imageset import ImageSet
from untrojan.models.classifier import Classifier
from untrojan.results.base import Audit, ImagesUsed
from untrojan.results.measurement import Example


def audit(classifier: Classifier, images: ImageSet, **settings: Any) -> Audit:
    origin, preprocessing = classifier.origin, asdict(classifier.preprocessing)
    return Audit(
        format=origin.format,
        revision=origin.revision,
        arch=origin.arch,
        arch_sha256=origin.arch_sha256,
        classes=classifier.classes,
        labels_sha256=hashlib.sha256(ascii(list(classifier.labels)).encode()).hexdigest()
        if classifier.labels
        else None,
        outputs=classifier.model.kind,
        preprocessing=preprocessing.pop("geometry")
        | preprocessing
        | {key: list(preprocessing[key]) for key in ("mean", "std")},
        images=ImagesUsed(source=images.source, count=len(images), skipped=images.skipped, sha256=images.sha256()),
        device=classifier.device.type,
        settings=settings,
    )


def class_names(classifier: Classifier, examples: Iterable[Example], others: Iterable[int] = ()) -> dict[int, str]:
    mentioned = {*others, *(index for one in examples for index in (one.before, one.after))}
    return {index: name for index in sorted(mentioned) if (name := classifier.label(index)) and name != str(index)}


def notes_on(classifier: Classifier, images: ImageSet) -> list[str]:
    skipped = [f"{images.skipped} of the images could not be read and were skipped."] if images.skipped else []
    return [*classifier.notes, *skipped]
