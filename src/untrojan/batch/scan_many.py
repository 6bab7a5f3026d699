"""Scan many models: results stream, a failure stops nothing, and a rerun skips what is done."""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import torch

from untrojan.batch.cluster import connected
from untrojan.core import files
from untrojan.core.errors import UntrojanError, sentence
from untrojan.detection.effort import EffortName
from untrojan.detection.scan import Method, Settings, examine, prepare, scan_audit
from untrojan.formats.load import LoadOptions
from untrojan.formats.names import models_in
from untrojan.images.imageset import Images, ImageSet
from untrojan.models.classifier import Classifier
from untrojan.models.precision import choose_device
from untrojan.report.folder import INDEX, RESULT, check_folder
from untrojan.report.html import index_page
from untrojan.results.base import Failure
from untrojan.results.scan import ScanResult

Scanned = ScanResult | Failure


def expand(models: Iterable[files.PathLike]) -> list[str]:
    """Names as typed, with each folder of models replaced by the models in it."""
    names: list[str] = []
    for model in [os.fspath(one) for one in models]:
        inside = models_in(Path(model)) if Path(model).is_dir() else []
        names += map(str, inside) if inside and inside != [Path(model)] else [model]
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
        **load_options: How to read and feed the model: the keywords of `untrojan.load`, such as `mean` and `std`.

    Example:
        >>> for result in untrojan.scan_many("models/", "photos/", out="reports"):
        ...     print(result)
    """
    if unknown := load_options.keys() - LoadOptions.__annotations__.keys():
        raise TypeError(f"scan_many() got an unexpected keyword argument {min(unknown)!r}")
    names = expand([models] if isinstance(models, str | os.PathLike) else models)
    settings = Settings(method, effort, seed, patch_size, grid)
    batch = _Batch(images, settings, load_options, None if out is None else Path(out))
    if batch.out:
        check_folder(batch.out, [*names, images])
    return _indexed(batch, names, ray)


def _indexed(batch: "_Batch", names: list[str], ray: str | None) -> Iterator[Scanned]:
    rows = []
    try:
        for result in batch.run(names, ray):
            rows.append((result, folder_name(result.model)))
            yield result
    finally:
        if batch.out and rows:
            files.write(batch.out / INDEX, index_page(rows))


def _examine_on(
    device: str | torch.device | None, classifier: Classifier, sample: ImageSet, settings: Settings
) -> ScanResult:
    return examine(classifier.to(choose_device(device)), sample, settings, time.perf_counter())


@dataclass(frozen=True)
class _Batch:
    images: Images
    settings: Settings
    load_options: LoadOptions
    out: Path | None

    def run(self, names: list[str], ray: str | None) -> Iterator[Scanned]:
        with connected(ray) if ray else nullcontext() as cluster:
            for name in names:
                try:
                    result = self._start(name, cluster)
                except Exception as error:  # whatever one model does, the others are still scanned
                    result = Failure(model=name, error=sentence(error))
                if result:
                    yield result
                if cluster:
                    yield from (self._keep(*job) for job in cluster.finished(drain=name == names[-1]))

    def _start(self, name: str, cluster: Any) -> Scanned | None:
        """None where the scan has gone to the cluster."""
        started = time.perf_counter()
        options: LoadOptions = self.load_options | ({"device": "cpu"} if cluster else {})
        classifier, sample = prepare(name, self.images, self.settings, options)
        if earlier := self._earlier(classifier, sample):
            return earlier
        job = partial(_examine_on, self.load_options.get("device"), classifier, sample, self.settings)
        if cluster and cluster.submit(name, job):
            return None
        return self._keep(name, examine(classifier, sample, self.settings, started))

    def _earlier(self, classifier: Classifier, sample: ImageSet) -> ScanResult | None:
        """A stored result of the same weights, code, images and settings."""
        if self.out:
            with suppress(OSError, ValueError):
                stored = ScanResult.read(self.out / folder_name(classifier.name) / RESULT)
                now = scan_audit(classifier, sample, self.settings).model_copy(update={"device": stored.audit.device})
                if (stored.sha256, stored.audit) == (classifier.sha256, now):
                    return stored
        return None

    def _keep(self, name: str, result: ScanResult | UntrojanError) -> Scanned:
        if isinstance(result, UntrojanError):
            return Failure(model=name, error=str(result))
        if self.out:
            result.save(self.out / folder_name(name))
        return result
