"""Class names from a --labels file."""

import csv
import json
from pathlib import Path
from typing import Any

from untrojan.core import limits
from untrojan.core.errors import UntrojanError, explained


def read_labels(path: Path, classes: int) -> list[str]:
    """One name a line, a table with a column of class numbers, or JSON. The class count settles what is a header."""
    with explained(f"{path} cannot be read as class names", "save it as UTF-8 text, one name a line, or as JSON"):
        limits.check(path.stat().st_size, limits.TEXT_BYTES, f"The size in bytes of {path}")
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content)).strip()
        names = _from_json(json.loads(text)) if text.startswith(("[", "{")) else _from_lines(text, classes)
    if len(names) != classes:
        raise UntrojanError(f"{path} names {len(names)} classes, but the model has {classes}; give one name for each.")
    return names


def _from_json(data: Any) -> list[str]:
    if isinstance(data, dict):
        data = data.get("id2label", data)
        if all(isinstance(value, int) for value in data.values()):
            data = {index: name for name, index in data.items()}
        data = _in_order({int(index): name for index, name in data.items()})
    return [str(name[-1] if isinstance(name, list) else name) for name in data]


def _in_order(numbered: dict[int, Any]) -> list[Any]:
    first = min(numbered)
    if first > 1 or sorted(numbered) != list(range(first, first + len(numbered))):
        raise ValueError("its class numbers have gaps")
    return [numbered[index] for index in sorted(numbered)]


def _from_lines(text: str, classes: int) -> list[str]:
    lines = [line.strip() for line in text.splitlines() if line.strip(' \t,;"')]
    for delimiter in "\t;,:|":
        rows = [
            [cell.strip() for cell in row if cell.strip()]
            for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        ]
        if names := _numbered(rows, classes):
            return names
    if names := _numbered([line.split(maxsplit=1) for line in lines], classes):
        return names
    if len(lines) == 1:
        return [cell.strip() for cell in next(csv.reader(lines, skipinitialspace=True))]
    if len(lines) == classes + 1 and lines[0].strip('"').lower() in ("name", "label", "class", "labels", "class_name"):
        lines = lines[1:]
    return [line.rstrip(",;").strip('"') for line in lines]


def _numbered(rows: list[list[str]], classes: int) -> list[str] | None:
    """Rows that hold a class number and a name, in either order. Other rows are headers."""
    for number, name in ((0, 1), (-1, 0)):
        cells = [(row[number].removesuffix(".0"), row[name]) for row in rows if len(row) > 1]
        pairs = [(int(index), label) for index, label in cells if index.isdecimal()]
        if len(pairs) > len(rows) / 2 or len(pairs) == classes:
            if len(dict(pairs)) < len(pairs):
                raise ValueError("a class number stands in it twice")
            return _in_order(dict(pairs))
    return None
