"""All the images of a source, in order and a shard at a time, so that any number fits in memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

from untrojan.core import limits
from untrojan.core.errors import UntrojanError
from untrojan.images import arrays, folders
from untrojan.images.catalogue import Entry
from untrojan.images.imageset import Images, as_arrays, describe, read_catalogue, reading, table_files


@dataclass(frozen=True)
class Pile:
    source: str
    count: int | None  # where it is known beforehand
    walk: Callable[[], Iterator[Entry]]  # from the start, each time
    class_names: Sequence[str] | None = None
    files: Callable[[Entry], list[Path]] | None = None  # that an image is read from

    def shards(self, size: int) -> Iterator[tuple[Entry, ...]]:
        with reading(self.source):
            yield from batched(self.walk(), size, strict=False)

    def pick(self, rows: Sequence[int]) -> list[Entry]:
        wanted, last = dict.fromkeys(rows), max(rows, default=-1)
        found = {row: entry for row, entry in zip(range(last + 1), self.walk(), strict=False) if row in wanted}
        return [found[row] for row in rows]


def read_pile(source: Images) -> Pile:
    name = describe(source)
    with reading(name):
        if isinstance(source, str | os.PathLike):
            return _of_path(Path(source), name)
        if pair := as_arrays(source):
            return Pile(name, len(pair[0]), partial(arrays.walk_array, *pair), getattr(source, "class_names", None))
        if isinstance(source, Iterator):
            raise UntrojanError("The images can be read only once, and tracing reads some again; give a Dataset.")
        return Pile(name, None, partial(arrays.walk_dataset, source))


def _of_path(path: Path, name: str) -> Pile:
    ending = path.suffix.lower()
    if path.is_dir() and (names := sorted(folders.list_images(path))):
        walk = partial(folders.walk, names, folders.reader_of_folder(path))
        return Pile(name, len(names), walk, files=lambda entry: [path / entry.name])
    if ending == ".zip":
        names, read = folders.open_zip(path)
        return Pile(name, len(names), partial(folders.walk, names, read), files=lambda _: [path])
    if ending in (".npz", ".npy"):
        images, labels = arrays.open_npz(path)
        return Pile(name, len(images), partial(arrays.walk_array, images, labels), files=lambda _: [path])
    class_names = read_catalogue(path, 1, 0).class_names  # it refuses whatever is no table
    from untrojan.images.tables import count_rows, walk_tables

    tables = table_files(path)
    limits.check(count := count_rows(tables), limits.IMAGE_FILES, f"The number of rows in {name}")
    return Pile(name, count, partial(walk_tables, tables), class_names, lambda _: tables)
