"""The suspects' profiles, on disk in shards. A rerun takes up those whose model and files are unchanged."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from untrojan.batch.cluster import connected
from untrojan.core import files, limits, progress
from untrojan.core.errors import UntrojanError
from untrojan.core.version import __version__
from untrojan.images.catalogue import Entry
from untrojan.images.imageset import decode_entries
from untrojan.images.piles import Pile
from untrojan.models.classifier import Classifier
from untrojan.models.origin import hash_state
from untrojan.models.precision import choose_device
from untrojan.tracing.profiles import Profiler, Profiles

_SHARD, _SHARD_VALUES = 1024, 2**24  # images, and their pixels' values, at most
UNREADABLE = -1


def _profiled(classifier: Classifier, profiler: Profiler, pixels: Tensor, device: str | None = None) -> Profiles:
    """`device` is for a worker, which is sent the model on the CPU."""
    moved = (
        classifier
        if device is None or choose_device(device) == classifier.device
        else classifier.to(choose_device(device))
    )
    return profiler.profiles(moved, pixels).to("cpu")


@dataclass
class Store:
    folder: Path
    names: list[str] = field(default_factory=list)
    labels: list[int | str | None] = field(default_factory=list)
    shards: list[Path] = field(default_factory=list)
    digest: hashlib._Hash = field(default_factory=hashlib.sha256)  # of the files' names and dates, or else the pixels
    reused: int = 0  # images
    problem: str | None = None  # with the last image that could not be read

    def fill(self, classifier: Classifier, profiler: Profiler, pile: Pile, ray: str | None, device: str | None) -> None:
        size = max(1, min(_SHARD, _SHARD_VALUES // torch.Size(classifier.geometry.shape).numel()))
        model = f"{__version__} {classifier.sha256} {classifier.origin.files} {classifier.origin.weight_set}"
        model += f" {classifier.origin.output} {classifier.preprocessing} {profiler}"
        model += hash_state(classifier.head) if classifier.head else ""
        with connected(ray, device != "cpu") if ray else nullcontext() as cluster:
            sent = classifier.to(torch.device("cpu")) if cluster else classifier
            for entries in pile.shards(size):
                self.shards.append(path := self.folder / f"{_key(model, pile, entries, len(self.names))}.safetensors")
                self.digest.update(path.stem.encode())
                self.names += (entry.name for entry in entries)
                self.labels += (entry.label for entry in entries)
                limits.check(len(self.names), limits.IMAGE_FILES, "The number of images")
                if pile.files and path.is_file():
                    self.reused += len(entries)
                    continue
                found = decode_entries(entries, classifier.geometry)
                self.problem, key = found.problem or self.problem, (path, found.rows, len(entries))
                pixels = found.pixels if found.rows else classifier.sample(1)
                self.digest.update(b"" if pile.files else (255 * found.pixels).byte().numpy().data)
                job = partial(_profiled, sent, profiler, pixels, device or "auto")
                if not (cluster and cluster.submit(key, job)):
                    _write(key, _profiled(classifier, profiler, pixels))
                for done, outcome in cluster.finished() if cluster else ():
                    _write(done, outcome)
                progress.report("Reading the suspects", len(self.names) / (pile.count or 2 * len(self.names)))
            for done, outcome in cluster.finished(drain=True) if cluster else ():
                _write(done, outcome)

    def __iter__(self) -> Iterator[Profiles]:
        """An image that could not be read has the class UNREADABLE."""
        return (Profiles(**load_file(path)) for path in self.shards)

    def take(self, rows: Tensor) -> Profiles:
        """`rows` are in rising order."""
        parts, start = [], 0
        for shard in self:
            parts.append(shard[rows[(rows >= start) & (rows < start + len(shard))] - start])
            start += len(shard)
        return Profiles.joined(parts)


def _key(model: str, pile: Pile, entries: Sequence[Entry], start: int) -> str:
    digest = hashlib.sha256(os.fsencode(f"{model} {start} {[entry.name for entry in entries]!a}"))
    for path in dict.fromkeys(path for entry in entries for path in (pile.files(entry) if pile.files else ())):
        with suppress(OSError):  # such a file is counted as unreadable
            found = path.stat()
            digest.update(f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}".encode())
    return digest.hexdigest()[:32]


def _write(shard: tuple[Path, list[int], int], profiles: Profiles | UntrojanError) -> None:
    """A `shard` is its file, the rows that could be read, and its length."""
    path, rows, count = shard
    if isinstance(profiles, UntrojanError):
        raise profiles
    tensors = {}
    for name, values in vars(profiles).items():
        tensors[name] = values.new_full((count, *values.shape[1:]), UNREADABLE if name == "classes" else 0)
        tensors[name][rows] = values[: len(rows)]
    files.write(path, save(tensors))
