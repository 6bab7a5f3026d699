"""The files that a trace's folder gets beside its result."""

import csv
import math
from pathlib import Path

import numpy as np

from untrojan.formats.names import FLAGGED
from untrojan.results.trace import THRESHOLD, Suspects, TraceResult

TABLE, GUARD = "images.csv", "guard.safetensors"
TRACE_FILES = (TABLE, FLAGGED, GUARD)
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def write_trace_files(result: TraceResult, folder: Path) -> None:
    if result.suspects:
        _write_table(result.suspects, folder / TABLE)
    if result.triggered is not None:
        np.savez_compressed(folder / FLAGGED, images=(255 * result.triggered).round().byte().numpy())
    if result.detector:
        result.detector.save(folder / GUARD)


def _write_table(suspects: Suspects, path: Path) -> None:
    """The highest score first. A name that a spreadsheet would run as a formula gets an apostrophe."""
    order = suspects.scores.nan_to_num(-1).argsort(descending=True, stable=True)
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        table = csv.writer(file)
        table.writerow(("image", "score", "flagged", "predicted"))
        for rows in order.split(4096):
            for row, score, answer in zip(
                *(one.tolist() for one in (rows, suspects.scores[rows], suspects.predicted[rows])), strict=True
            ):
                name = "'" * suspects.names[row].lstrip(" ").startswith(_FORMULA) + suspects.names[row]
                cells = ("", "") if math.isnan(score) else (f"{math.floor(score * 1e6) / 1e6:.6f}", answer)
                table.writerow((name, cells[0], str(score >= THRESHOLD).lower(), cells[1]))
