"""Find the images that carry a trigger."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from torch import nn

from untrojan.core import files
from untrojan.core.seeding import seeded
from untrojan.formats.load import LoadOptions, Model, load
from untrojan.images.imageset import Images, ImageSet, load_images
from untrojan.images.piles import read_pile
from untrojan.inversion.views import View
from untrojan.measuring.audit import audit, class_names, notes_on
from untrojan.measuring.pairs import given_pairs
from untrojan.models.classifier import Classifier
from untrojan.models.heads import Prototypes
from untrojan.report.folder import clear_folder
from untrojan.results.base import ImagesUsed
from untrojan.results.trace import TraceResult
from untrojan.tracing.imitations import IMAGES
from untrojan.tracing.job import Job
from untrojan.tracing.profiles import Profiler
from untrojan.tracing.store import UNREADABLE, Store
from untrojan.triggers import Backdoor
from untrojan.triggers.given import TriggerLike

_MOST_TRUSTED = 384
_CLUSTERED, _CLUSTERS = 192, 10
_WORK = ".untrojan-trace"


def trace(
    model: Model,
    suspects: Images,
    images: Images = None,
    trigger: TriggerLike | None = None,
    *,
    target: int | None = None,
    out: files.PathLike | None = None,
    ray: str | None = None,
    seed: int = 0,
    **load_options: Unpack[LoadOptions],
) -> TraceResult:
    """Rank images, and flag those that carry a trigger. No image is moved or changed.

    Args:
        model: A module, a model file or folder, a Hugging Face name, or a loaded `Classifier`.
        suspects: The images to rank, any number: a path, tensor, array, `(images, labels)` pair, Dataset or DataLoader.
        images: Trusted clean images, in any of those forms.
        trigger: A known trigger: a file saved by `scan` or `plant`, an RGBA PNG, or a `Backdoor`.
        target: The class that the trigger forces, where the trigger does not say.
        out: Gets the result's files. A run that was stopped goes on from what it left there.
        ray: Run the model in shards as Ray tasks: "local", or a cluster's address.
        seed: The same seed gives the same result.
        **load_options: How to read and feed the model: the keywords of `untrojan.load`, such as `mean` and `std`.

    Examples:
        >>> result = untrojan.trace("model/", "training-set/", "trusted/")
        >>> result.verdict, result.flagged
    """
    started, pile = time.perf_counter(), read_pile(suspects)
    if out is not None:
        clear_folder(Path(out), [model, suspects, images, trigger], triggers=False, traced=True)
    classifier = load(model, images=suspects if images is None else images, **load_options)
    profiler = Profiler.of(classifier)
    trusted = None if images is None else load_images(images, classifier.geometry, _MOST_TRUSTED, seed)
    sample = trusted or load_images(suspects, classifier.geometry, IMAGES if trigger is not None else 8, seed)
    given = given_pairs(classifier, sample.take([0]), trigger, None, target)
    classifier, device = classifier.checked_on(sample.pixels), load_options.get("device")
    with seeded(seed, classifier.device):
        viewed, backdoor = _as_classifier(classifier, suspects, sample, given.backdoor if given else None, seed)
    with _work_folder(out) as folder:
        (store := Store(folder)).fill(viewed, profiler, pile, ray, None if device is None else str(device))
        with seeded(seed, classifier.device):
            parts = Job(viewed, profiler, pile, store, trusted, sample, backdoor).run()
        skipped = int((parts["suspects"].predicted == UNREADABLE).sum())
        notes = notes_on(classifier, trusted or replace(sample, notes=()), scanned=False) + parts.pop("notes")
        if skipped:
            notes.append(
                f"{skipped} of the suspects could not be read" + (f" ({store.problem})." if store.problem else ".")
            )
        used = ImagesUsed(
            source=pile.source, count=len(store.names) - skipped, skipped=skipped, sha256=store.digest.hexdigest()
        )
        record = audit(classifier, sample, trusted=trusted and trusted.source, trigger=given is not None)
        result = TraceResult(
            **parts,
            model=classifier.name,
            sha256=classifier.sha256,
            trusted=len(trusted or ()),
            reused=store.reused,
            class_names=class_names(viewed, [], [one.target for one in parts["findings"] if one.target is not None]),
            notes=notes,
            audit=record.model_copy(update={"images": used}),
            seconds=time.perf_counter() - started,
            seed=seed,
        )
        if out is not None:
            result.save(out)
    return result


def _as_classifier(
    model: Classifier, suspects: Images, sample: ImageSet, backdoor: Backdoor | None, seed: int
) -> tuple[Classifier, Backdoor | None]:
    """With no trigger to aim at, a model that has no classes gets clusters of its outputs for them."""
    if backdoor:
        view = View.of(model, [backdoor], sample.pixels)
        return view.classifier, view.aimed([backdoor])[0]
    if model.task == "classification":
        return model, None
    outputs = model.logits(load_images(suspects, model.geometry, _CLUSTERED, seed).pixels)
    squash = nn.Sigmoid() if model.task == "multi-label" else nn.Identity()
    head = nn.Sequential(squash, Prototypes(squash(outputs), _CLUSTERS))
    return model.viewed(head, [f"cluster {number}" for number in range(_CLUSTERS)]), None


@contextmanager
def _work_folder(out: files.PathLike | None) -> Iterator[Path]:
    """Below `out`, it outlasts a run that fails."""
    if out is None:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
        return
    yield Path(out, _WORK)
    shutil.rmtree(Path(out, _WORK))
