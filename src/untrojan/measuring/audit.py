"""The record of exactly what was run on what."""

import hashlib
from collections.abc import Iterable
from typing import Any

from untrojan.core import dates
from untrojan.core.options import option
from untrojan.images.imageset import ImageSet
from untrojan.models.classifier import Classifier
from untrojan.results.base import Audit, ImagesUsed
from untrojan.results.measurement import Example


def audit(classifier: Classifier, images: ImageSet, **settings: Any) -> Audit:
    origin, fed = classifier.origin, classifier.preprocessing
    shape = {key: value for key, value in vars(fed.geometry).items() if key != "resizer"}
    return Audit(
        date=dates.today().isoformat(),
        format=origin.format,
        revision=origin.revision,
        arch=origin.arch,
        arch_sha256=origin.arch_sha256,
        task=classifier.task,
        classes=classifier.classes,
        labels_sha256=hashlib.sha256(ascii(list(classifier.labels)).encode()).hexdigest()
        if classifier.labels
        else None,
        outputs=classifier.model.kind,
        preprocessing=shape
        | {
            "mean": list(fed.mean),
            "std": list(fed.std),
            "origin": fed.origin,
            "upsample": fed.upsample,
            "bgr": fed.bgr,
        },
        images=ImagesUsed(source=images.source, count=len(images), skipped=images.skipped, sha256=images.sha256()),
        device=classifier.device.type,
        settings=settings,
        files={} if classifier.is_edited else dict(origin.files),
        base_sha256=classifier.base.sha256 if classifier.base else None,
        weight_set=origin.weight_set,
        output=origin.output,
        options=dict(origin.options),
    )


def class_names(classifier: Classifier, examples: Iterable[Example], others: Iterable[int] = ()) -> dict[int, str]:
    mentioned = {*others, *(index for one in examples for index in (one.before, one.after))}
    return {index: name for index in sorted(mentioned) if (name := classifier.label(index)) and name != str(index)}


def notes_on(classifier: Classifier, images: ImageSet, scanned: bool = True) -> list[str]:
    """Unless all sets of weights were `scanned`, only the first was used."""
    notes = [*classifier.notes, *images.notes]
    if classifier.other_sets and not scanned:
        others = ", ".join(str(one.origin.weight_set) for one in classifier.other_sets)
        notes.append(f"The weights {classifier.origin.weight_set} were used; {option('weights')} chooses {others}.")
    return notes
