"""Parquet and Arrow files in the Hugging Face image layout."""

import itertools
import json
from collections.abc import Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from untrojan.core import limits
from untrojan.core.errors import UntrojanError
from untrojan.images.catalogue import Catalogue, Entry, spread
from untrojan.images.decoding import decode

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category")
_PATH_COLUMNS = ("image", "path", "image_path", "file_name")


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        is_arrow = path.suffix.lower() == ".arrow"
        self.table = pa.ipc.open_stream(pa.memory_map(str(path))).read_all() if is_arrow else None
        self.schema = self.table.schema if is_arrow else pq.read_schema(path)  # type: ignore[union-attr]
        self.rows: int = self.table.num_rows if is_arrow else pq.read_metadata(path).num_rows  # type: ignore[union-attr]

    def column(self, name: str) -> Iterator[pa.Array]:
        if self.table is not None:
            return iter(self.table.column(name).chunks)
        return (batch.column(0) for batch in pq.ParquetFile(self.path).iter_batches(256, columns=[name]))


def read_tables(paths: list[Path], limit: int, seed: int) -> Catalogue:
    """The shards of one data set, whose rows are numbered through."""
    shards = [_Shard(path) for path in paths]
    schema, count = shards[0].schema, sum(shard.rows for shard in shards)
    limits.check(count, limits.IMAGE_FILES, f"The number of rows in {paths[0]}")
    pictures, column = _image_column(schema, paths[0]), _label_column(schema)
    labels = [label for shard in shards for label in _labels(shard, column)]
    chosen = spread(labels, limit, seed)

    readers, start, wanted = {}, 0, np.sort(np.array(chosen, int))
    for shard in shards:
        for cells in shard.column(pictures):
            rows = wanted[slice(*wanted.searchsorted([start, start + len(cells)]))]
            for row, cell in zip(rows.tolist(), cells.take(rows - start).to_pylist(), strict=True):
                readers[row] = partial(_decode_cell, cell, shard.path.parent)
            start += len(cells)

    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    entries = [Entry(str(row), labels[row], readers[row]) for row in chosen]
    names = features[column].get("names") if isinstance(features.get(column), dict) else None
    return Catalogue(entries, names, all_labels=sorted({label for label in labels if isinstance(label, str)}))


def count_rows(paths: list[Path]) -> int:
    return sum(_Shard(path).rows for path in paths)


def walk_tables(paths: list[Path]) -> Iterator[Entry]:
    rows = itertools.count()
    for shard in map(_Shard, paths):
        cells = (cell for part in shard.column(_image_column(shard.schema, shard.path)) for cell in part.to_pylist())
        for cell, label in zip(cells, _labels(shard, _label_column(shard.schema)), strict=True):
            yield Entry(str(next(rows)), label, partial(_decode_cell, cell, shard.path.parent))


def _label_column(schema: pa.Schema) -> str | None:
    return next((name for name in _LABEL_COLUMNS if name in schema.names), None)


def _image_column(schema: pa.Schema, path: Path) -> str:
    def holds_files(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return bool({"bytes", "path"} & {field.name for field in kind})
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    names = sorted((field.name for field in schema if holds_files(field.type)), key=lambda name: name != "image")
    names += [name for name in _PATH_COLUMNS if name in schema.names]
    if not names:
        raise UntrojanError(f"{path} has no image column; give a file in the Hugging Face image layout.")
    return names[0]


def _labels(shard: _Shard, column: str | None) -> list[int | str | None]:
    """A row with several labels counts as having none."""
    if column not in shard.schema.names:
        return [None] * shard.rows
    cells = (cell for part in shard.column(str(column)) for cell in part.to_pylist())
    return [cell if not isinstance(cell, list) else cell[0] if len(cell) == 1 else None for cell in cells]


def _decode_cell(cell: Any, folder: Path, enough: int | None) -> Tensor:
    content = (cell.get("bytes") or cell["path"]) if isinstance(cell, dict) else cell
    return decode(BytesIO(content) if isinstance(content, bytes) else folder / content, enough)
