"""Class names from a file of labels."""

import csv
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from untrojan.core import limits
from untrojan.core.errors import UntrojanError, explained
from untrojan.core.files import PathLike

_NAME_HEADER = re.compile(r"((class|label|category|sign|display)[ _-]?)?names?|labels?|class(es)?|category", re.I)
_NUMBER_HEADER = re.compile(r"((class|label|category)[ _-]?)?(id|idx|index|no|nr|number)\.?|label|class|#|", re.I)


def given_labels(given: Sequence[str] | PathLike | None, classes: int | None = None) -> list[str] | None:
    """From a list or a file. `classes` is their number, if the model decides that."""
    if isinstance(given, str | os.PathLike):
        return read_labels(Path(given), classes)
    if given is not None and classes not in (None, len(given)):
        raise UntrojanError(f"There are {len(given)} labels, but the model has {classes} classes; give one for each.")
    return None if given is None else list(given)


def read_labels(path: Path, classes: int | None) -> list[str]:
    """One name a line, a table with a column of names or of class numbers, or JSON."""
    with explained(f"{path} cannot be read as class names", "save it as UTF-8 text, one name a line, or as JSON"):
        limits.check(path.stat().st_size, limits.TEXT_BYTES, f"The size in bytes of {path}")
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content)).strip("\r\n ")
        names = _from_json(json.loads(text)) if text.startswith(("[", "{")) else _from_lines(text, classes)
    if classes not in (None, len(names)):
        raise UntrojanError(f"{path} names {len(names)} classes, but the model has {classes}; give one name for each.")
    return names


def _from_json(data: Any) -> list[str]:
    if isinstance(data, dict):
        for key in ("id2label", "labels", "label_names", "classes", "names"):
            if isinstance(data.get(key), list | dict):
                return _from_json(data[key])
        if all(isinstance(value, int) for value in data.values()):
            return _in_order([(index, name) for name, index in data.items()])
        return _in_order([(int(index), name[-1] if isinstance(name, list) else name) for index, name in data.items()])
    if all(isinstance(row, dict) for row in data):
        names = _from_table(list(data[0]), [[str(row[key]) for key in data[0]] for row in data])
        if names is None:
            raise ValueError("its records have no field called name")
        return names
    if all(isinstance(row, list) for row in data):
        return _from_table(None, [list(map(str, row)) for row in data]) or [str(row[-1]) for row in data]
    return list(map(str, data))


def _from_lines(text: str, classes: int | None) -> list[str]:
    lines = [line for line in text.splitlines() if line.strip(' \t,;"')]
    for delimiter in "\t;,:|":
        table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in table]
        rows = [row for row in rows if sum(map(bool, row)) > 1]  # titles and footnotes have one cell
        if len(rows) >= min(classes or len(lines), len(lines) / 2) and len(lines) > 1:
            numbered = (at for at, row in enumerate(rows) if any(_number(cell) is not None for cell in row))
            first = 1 if any(map(_NAME_HEADER.fullmatch, rows[0])) else next(numbered, 1)
            header = rows[first - 1] if first and len(rows) > (classes or 0) else None
            if names := _from_table(header, rows[first:] if header else rows):
                return names
    lines = [line.strip() for line in lines]
    if len(lines) == 1:
        return [cell.strip() for cell in next(csv.reader(lines, skipinitialspace=True))]
    lines = [line.rstrip(",;").strip('"') for line in lines]
    if classes in (None, len(lines) - 1) and _NAME_HEADER.fullmatch(lines[0]):
        lines = lines[1:]
    return _without_numbering(lines)


def _from_table(header: list[str] | None, rows: list[list[str]]) -> list[str] | None:
    """None where nothing marks these rows as a table: neither a header of names nor a column of class numbers."""
    columns = list(zip(*rows, strict=False))
    titles = (header or []) + [""] * len(columns)
    numeric = [at for at, column in enumerate(columns) if all(_number(cell) is not None for cell in column)]
    worded = [at for at, column in enumerate(columns) if at not in numeric and all(column)]
    named = [at for at in (*worded, *numeric) if _NAME_HEADER.fullmatch(titles[at])]
    name = next(iter([at for at in named if at in worded] + worded + named + numeric[1:]), None)
    numbers = [at for at in numeric if at != name]
    if name in named:  # the header is in words that we know, so it also says which column numbers the classes
        numbers = sorted((at for at in numbers if _NUMBER_HEADER.fullmatch(titles[at])), key=lambda at: not titles[at])
    if name is None or not (numbers or name in named):
        return None
    if not numbers:
        return list(columns[name])
    return _in_order(
        [(int(float(number)), label) for number, label in zip(columns[numbers[0]], columns[name], strict=True)]
    )


def _without_numbering(lines: list[str]) -> list[str]:
    """The names in "0 cat", "1 dog". In "1 year", "2 years" and in "20 km/h", the numbers are part of the names."""
    pairs = [(int(found[1]), found[2]) for line in lines if (found := re.fullmatch(r"(\d+)[.)]?\s+(.+)", line))]
    if len(pairs) < len(lines) or not _is_numbering(pairs):
        return lines
    distinct = len({name.removesuffix("s") for _, name in pairs})
    return _in_order(pairs) if distinct > len(pairs) * 0.9 else lines


def _number(cell: str) -> int | None:
    return int(float(cell)) if re.fullmatch(r"\d+(\.0)?", cell) else None


def _is_numbering(pairs: list[tuple[int, str]]) -> bool:
    numbers = sorted(number for number, _ in pairs)
    return any(numbers == list(range(first, first + len(pairs))) for first in (0, 1))


def _in_order(pairs: list[tuple[int, str]]) -> list[str]:
    if not _is_numbering(pairs):
        raise ValueError("its class numbers have gaps or repeats")
    return [str(name) for _, name in sorted(pairs, key=lambda pair: pair[0])]
