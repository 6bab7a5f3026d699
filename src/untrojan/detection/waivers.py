"""Waiver files: writing one for a reviewed result, and applying one to a new result."""

import datetime
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import tomlkit
from pydantic import BaseModel, ValidationError

from untrojan.core import dates, files, limits
from untrojan.core.errors import UntrojanError, explained, printable
from untrojan.core.options import option
from untrojan.results.scan import Finding, ScanResult
from untrojan.results.waiver import Waiver

_DECIDES_OUTPUTS = {"arch_sha256", "task", "classes", "labels_sha256", "output", "weight_set"}


class _WaiverFile(BaseModel, extra="forbid"):
    format_version: Literal[1] = 1
    waiver: list[Waiver] = []


def accept(
    result: ScanResult | files.PathLike, reason: str, until: datetime.date | str, to: files.PathLike
) -> list[Waiver]:
    """Waive the findings of a scan that you have reviewed, for this very model and until a date.

    Args:
        result: A scan's result, its result.json, or the folder that holds that.
        reason: Why the findings can be lived with. Reports quote it.
        until: The last day on which the waivers hold, such as "2030-06-30".
        to: The TOML file that gets them. Its other waivers and its comments stay.

    Examples:
        >>> untrojan.accept("report/result.json", "The logo is on all our own photos.", "2030-06-30", "waivers.toml")
    """
    scanned, path = result if isinstance(result, ScanResult) else _read_result(Path(result)), Path(to)
    _check_waivable(scanned)
    if not reason.strip():
        raise UntrojanError(f"{option('reason')} is empty; say why the finding can be lived with.")
    with explained(f"{option('until', str(until))} is no date", "write it as year-month-day, such as 2030-06-30"):
        last_day = datetime.date.fromisoformat(str(until).strip())
    if last_day < dates.today():
        raise UntrojanError(f"{last_day} is past, so the waiver would never hold; give a later {option('until')}.")
    waivers = [
        Waiver(model=_name(scanned), reason=reason, until=last_day, **_binding(scanned, one))
        for one in scanned.findings
    ]
    document, earlier = _parsed(path) if path.exists() else (tomlkit.parse("format_version = 1\n\n"), [])
    document.setdefault("format_version", 1)
    entries = document.setdefault("waiver", tomlkit.aot())
    for finding, waiver in zip(scanned.findings, waivers, strict=True):
        entry = waiver.model_dump(exclude_defaults=True)
        renewed = [entries[at] for at, one in enumerate(earlier) if _is_for(one, scanned, finding)]
        for stored in renewed:
            stored.update(entry)
        if not renewed:
            entries.append(entry)
    files.write(path, tomlkit.dumps(document))
    return waivers


def read_waivers(path: files.PathLike | None) -> tuple[Waiver, ...]:
    return () if path is None else tuple(_parsed(Path(path))[1])


def with_waivers(result: ScanResult, waivers: Sequence[Waiver]) -> ScanResult:
    """Each finding gets the waiver that holds for it today, or is told why the nearest one does not."""

    def waived(finding: Finding) -> Finding:
        latest = max((one for one in waivers if _is_for(one, result, finding)), key=lambda one: one.until, default=None)
        holds = latest is not None and latest.until >= dates.today()
        if latest:
            refusal = None if holds else f"Its waiver ran out on {latest.until}."
        elif any(one.sha256 == outputs_hash(result) for one in waivers):
            refusal = "This model's waiver is for another target."
        else:
            named = any(one.model == _name(result) for one in waivers)
            refusal = "The waiver with this model's name is for other weights, files or options." if named else None
        return finding.model_copy(update={"waiver": latest if holds else None, "not_waived": refusal})

    return result.model_copy(update={"findings": [waived(one) for one in result.findings]})


def outputs_hash(result: ScanResult) -> str:
    """Of the weights, configs, code and preprocessing. Where the files lie and what they are called is left out."""
    audit = result.audit
    facts = audit.model_dump(include=_DECIDES_OUTPUTS) | {
        "weights": result.sha256,
        "files": sorted(audit.files.values()),
        "arch": audit.arch.rpartition(":")[2] if audit.arch and audit.arch_sha256 else audit.arch,
        "preprocessing": {key: value for key, value in audit.preprocessing.items() if key != "origin"},
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _name(result: ScanResult) -> str:
    return printable(Path(result.model).name)


def _binding(result: ScanResult, finding: Finding) -> dict[str, Any]:
    target = finding.mode if finding.target is None else finding.target
    return {"sha256": outputs_hash(result), "target": target, "off": finding.mode == "label-off"}


def _is_for(waiver: Waiver, result: ScanResult, finding: Finding) -> bool:
    return all(getattr(waiver, key) == value for key, value in _binding(result, finding).items())


def _check_waivable(result: ScanResult) -> None:
    if not result.findings:
        raise UntrojanError(f"The verdict on {result.model} is {result.verdict}, and only a finding can be waived.")
    if result.audit.format == "function":
        raise UntrojanError("A function has no weights to bind a waiver to, so its findings cannot be waived.")
    if result.audit.options is None:
        raise UntrojanError("This result does not hash all the model's files; scan again, and accept the new one.")


def _read_result(path: Path) -> ScanResult:
    path = path / "result.json" if path.is_dir() else path
    limits.check(path.stat().st_size, limits.TEXT_BYTES, f"The size in bytes of {path}")
    with explained(f"{path} is no result of a scan", f"give the result.json that a scan wrote to {option('out')}"):
        return ScanResult.read(path)


def _parsed(path: Path) -> tuple[tomlkit.TOMLDocument, list[Waiver]]:
    with explained(f"The waivers in {path} cannot be read", "give a TOML file in UTF-8, as untrojan accept writes"):
        limits.check(path.stat().st_size, limits.WAIVER_BYTES, f"The size in bytes of {path}")
        document = tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    try:
        return document, _WaiverFile.model_validate(document.unwrap()).waiver
    except ValidationError as error:
        first = error.errors()[0]
        place = " ".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"][:3])
        raise UntrojanError(f"{path} is no valid file of waivers ({place}: {first['msg']}); correct it.") from error
