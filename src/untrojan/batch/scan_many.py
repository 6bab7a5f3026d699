"""Scan many models: results stream, a failure stops nothing, and a rerun skips what is done."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

import torch

from untrojan.batch.cluster import Cluster, connected
from untrojan.core import files
from untrojan.core.errors import FAILURES, UntrojanError, sentence
from untrojan.core.options import uses_flags, using_flags
from untrojan.detection.effort import EffortName
from untrojan.detection.scan import Method, Settings, examine, judged_set, prepare, scan_audit
from untrojan.detection.waivers import read_waivers, with_waivers
from untrojan.formats.inventory import inventory
from untrojan.formats.load import LoadOptions
from untrojan.images.imageset import Images, ImageSet
from untrojan.models.classifier import Classifier
from untrojan.models.precision import choose_device
from untrojan.report.folder import INDEX, RESULT, clear_folder
from untrojan.report.html import index_page
from untrojan.results.base import Failure
from untrojan.results.scan import ScanResult

type Scanned = ScanResult | Failure
_log = logging.getLogger(__name__)


def expand(models: Iterable[files.PathLike], leave_out: Iterable[object] = ()) -> list[str]:
    """Names as typed, with each folder replaced by whatever in it may be a model. The run's other inputs are none."""
    others = [Path(one) for one in leave_out if isinstance(one, str | os.PathLike)]
    names: list[str] = []
    for model in [os.fspath(one) for one in models]:
        inside = inventory(Path(model), others) if Path(model).is_dir() else []
        names += [model if path == Path(model) else str(path) for path in inside] or [model]
    return list(dict.fromkeys(names))


def folder_name(model: str) -> str:
    """Readable, and different for models of the same name in different folders."""
    readable = re.sub(r"[^\w.=-]+", "_", Path(model).name, flags=re.ASCII).strip("._")[:80]
    return f"{readable}-{hashlib.sha256(os.fsencode(model)).hexdigest()[:8]}"


def scan_many(
    models: Iterable[files.PathLike] | files.PathLike,
    images: Images = None,
    *,
    out: files.PathLike | None = None,
    ray: str | None = None,
    method: Method = "auto",
    effort: EffortName = "standard",
    seed: int = 0,
    patch_size: int | None = None,
    grid: bool = False,
    self_test: bool = False,
    accept: files.PathLike | None = None,
    **load_options: Unpack[LoadOptions],
) -> Iterator[ScanResult | Failure]:
    """Scan several models, and yield each result as it finishes. A model that fails stops nothing.

    Args:
        models: Model files, model folders, folders of models or Hugging Face names.
        images: Clean images: a path, tensor, array, `(images, labels)` pair, Dataset or DataLoader.
        out: Gets a folder for each model and an index page. A rerun skips what is done and unchanged.
        ray: Scan as Ray tasks: "local", or a cluster's address.
        method: "auto" is untrojan's own scan; "sts" and "weights" are the two papers' detectors.
        effort: How long to search: "quick", "standard" or "thorough".
        seed: The same seed gives the same result.
        patch_size: For "sts", the trigger's side in pixels, if known.
        grid: For "sts", try every side up to `patch_size`.
        self_test: Also plant test backdoors in copies of the model, and scan those. If a plain patch is missed,
            "none-found" becomes "inconclusive".
        accept: A file of waivers, from `untrojan.accept`. A waived finding stays in the result, with its `waiver`.
        **load_options: How to read and feed the model: the keywords of `untrojan.load`, such as `mean` and `std`.

    Examples:
        >>> for result in untrojan.scan_many("models/", "photos/", out="reports"):
        ...     print(result)
    """
    if unknown := load_options.keys() - LoadOptions.__annotations__.keys():
        raise TypeError(f"scan_many() got an unexpected keyword argument {min(unknown)!r}")
    typed = [models] if isinstance(models, str | os.PathLike) else models
    names = expand(typed, [images, load_options.get("labels"), accept])
    settings = Settings(method, effort, seed, patch_size, grid, self_test=self_test, waivers=read_waivers(accept))
    batch = _Batch(images, settings, load_options, None if out is None else Path(out))
    if batch.out:
        clear_folder(batch.out, [*names, images, accept])
    return _indexed(batch, names, ray)


def _indexed(batch: _Batch, names: list[str], ray: str | None) -> Iterator[Scanned]:
    rows = []
    try:
        for result in batch.run(names, ray):
            rows.append((result, folder_name(result.model)))
            yield result
    finally:
        if batch.out and rows:
            files.write(batch.out / INDEX, index_page(rows))


def _examine_on(
    device: str | torch.device | None, flags: bool, classifier: Classifier, sample: ImageSet, settings: Settings
) -> ScanResult:
    with using_flags(flags):
        chosen = choose_device(device)
        return examine(
            classifier if chosen == classifier.device else classifier.to(chosen), sample, settings, time.perf_counter()
        )


@dataclass(frozen=True)
class _Batch:
    images: Images
    settings: Settings
    load_options: LoadOptions
    out: Path | None

    def run(self, names: list[str], ray: str | None) -> Iterator[Scanned]:
        wants_gpu = str(self.load_options.get("device")) != "cpu"
        with connected(ray, wants_gpu) if ray else nullcontext() as cluster:
            for name in names:
                if result := self._guarded(name, partial(self._start, name, cluster)):
                    yield result
                for done, outcome in cluster.finished(drain=name == names[-1]) if cluster else ():
                    yield self._guarded(done, partial(self._keep, done, outcome))

    def _guarded[T](self, name: str, work: Callable[[], T]) -> T | Failure:
        """Whatever one model does, the others are still scanned, and its earlier verdict does not stay."""
        try:
            return work()
        except FAILURES as error:
            _log.info("%s failed", name, exc_info=True)
            with suppress(UntrojanError, OSError):
                self._clear(name)
            return Failure(model=name, error=sentence(error))

    def _start(self, name: str, cluster: Cluster | None) -> ScanResult | None:
        """None where the scan has gone to the cluster."""
        started = time.perf_counter()
        options: LoadOptions = self.load_options | ({"device": "cpu"} if cluster else {})
        classifier, sample = prepare(name, self.images, self.settings, options)
        if earlier := self._earlier(classifier, sample):
            return earlier
        self._clear(name)
        if not cluster:
            return self._keep(name, examine(classifier, sample, self.settings, started))
        job = partial(_examine_on, self.load_options.get("device"), uses_flags(), classifier, sample, self.settings)
        return None if cluster.submit(name, job) else self._keep(name, job())

    def _earlier(self, classifier: Classifier, sample: ImageSet) -> ScanResult | None:
        """A stored result of the same files, images and settings."""
        if self.out:
            with suppress(OSError, ValueError):
                stored = ScanResult.read(self.out / folder_name(classifier.name) / RESULT)
                judged = judged_set(classifier, stored.audit)
                unchanged = stored.audit.model_dump(include={"date", "device", "options"})
                now = scan_audit(judged, sample, self.settings).model_copy(update=unchanged)
                sets = [one.origin.weight_set for one in (classifier, *classifier.other_sets) if classifier.other_sets]
                if (stored.sha256, stored.audit, list(stored.weight_sets)) == (judged.sha256, now, sets):
                    return stored.model_copy(update={"reused": True}) if self._waived_alike(stored) else None
        return None

    def _waived_alike(self, stored: ScanResult) -> bool:
        """A result keeps no findings of the other sets of weights, whose waivers may have run out."""
        hides_a_waiver = "backdoored" in stored.weight_sets.values() and stored.gate != "backdoored"
        return not hides_a_waiver and with_waivers(stored, self.settings.waivers).findings == stored.findings

    def _clear(self, name: str) -> None:
        if self.out:
            clear_folder(self.out / folder_name(name))

    def _keep(self, name: str, result: ScanResult | UntrojanError) -> ScanResult:
        if isinstance(result, UntrojanError):
            raise result
        if self.out:
            result.save(self.out / folder_name(name))
        return result
