"""Parquet files in the Hugging Face image layout."""

import io
import json
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from untrojan.core import limits
from untrojan.core.errors import UntrojanError
from untrojan.images.catalogue import Catalogue, Entry, spread
from untrojan.images.geometry import decode

_LABEL_COLUMNS = ("label", "labels", "fine_label")


def read_parquet(path: Path, limit: int, seed: int) -> Catalogue:
    file = pq.ParquetFile(path)
    schema, count = file.schema_arrow, file.metadata.num_rows
    limits.check(count, limits.IMAGE_FILES, f"The number of rows in {path}")
    pictures = [field.name for field in schema if pa.types.is_struct(field.type) or pa.types.is_binary(field.type)]
    if not pictures:
        raise UntrojanError(f"{path} has no image column; give a file in the Hugging Face image layout.")
    column = next((name for name in _LABEL_COLUMNS if name in schema.names), None)
    labels = file.read([column]).column(0).to_pylist() if column else [None] * count
    chosen = spread(labels, limit, seed)

    cells: dict[int, dict[str, bytes] | bytes] = {}
    start, wanted = 0, np.sort(np.array(chosen, int))
    for batch in file.iter_batches(256, columns=["image" if "image" in pictures else pictures[0]]):
        rows = wanted[slice(*wanted.searchsorted([start, start + len(batch)]))]
        cells.update(zip(rows.tolist(), batch.column(0).take(rows - start).to_pylist(), strict=True))
        start += len(batch)

    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    entries = [Entry(str(row), labels[row], partial(_decode_cell, cells[row])) for row in chosen]
    return Catalogue(entries, features.get(column, {}).get("names"))


def _decode_cell(cell: dict[str, bytes] | bytes) -> Tensor:
    return decode(io.BytesIO(cell["bytes"] if isinstance(cell, dict) else cell))
