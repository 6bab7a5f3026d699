"""The files that a result's folder gets. Only untrojan's own earlier output is ever replaced."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from untrojan.core import files
from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.formats.names import MANIFEST, TRIGGER_FILE
from untrojan.report.html import page
from untrojan.report.pictures import SOFTWARE, trigger_png
from untrojan.report.trace_files import TRACE_FILES, write_trace_files
from untrojan.results.base import Result
from untrojan.results.scan import ScanResult
from untrojan.results.trace import TraceResult
from untrojan.triggers.storage import is_trigger_file, save_backdoor, trigger_stem

RESULT, REPORT, INDEX = "result.json", "report.html", "index.html"
_SIGNED = re.compile(rb"<footer>Made by untrojan [\w.]+</footer>\s*</body>\s*</html>\s*$")


def _outputs_in(folder: Path, triggers: bool, traced: bool) -> list[Path]:
    """The files there that have the names of a result's."""
    found = [path for path in folder.glob("trigger*") if triggers and re.fullmatch(TRIGGER_FILE, path.name)]
    names = (*TRACE_FILES * traced, INDEX, REPORT, RESULT)
    return [*found, *(folder / name for name in names if os.path.lexists(folder / name))]


def _stored_result(path: Path) -> dict:
    stored = json.loads(path.read_bytes())
    return stored if {"schema_version", "command", "model", "seconds", "seed"} <= stored.keys() else {}


def _is_ours(path: Path) -> bool:
    """Each kind of file says so itself."""
    if path.is_symlink() or not path.is_file():
        return False
    try:
        if path.name == RESULT:
            return bool(_stored_result(path))
        if path.name in TRACE_FILES:
            return _stored_result(path.with_name(RESULT))["command"] == "trace"
        if path.suffix == ".html":
            return bool(_SIGNED.search(path.read_bytes()[-200:]))
        if path.suffix == ".png":
            with Image.open(path) as picture:
                if picture.info.get("Software") == SOFTWARE:
                    return True
        return is_trigger_file(path, recovered=True) or _listed_by_unsigned_result(path)
    except Exception:  # whatever cannot be read is someone else's
        return False


def _listed_by_unsigned_result(trigger: Path) -> bool:
    """Release 0.1.0 did not sign its trigger files; the result beside them says how many there are."""
    stored = _stored_result(trigger.with_name(RESULT))
    ranks = range(len((stored.get("scan") or stored)["findings"])) if stored["audit"]["version"] == "0.1.0" else ()
    return trigger.stem in map(trigger_stem, ranks) and is_trigger_file(trigger.with_suffix(".safetensors"))


def check_folder(folder: Path, inputs: Iterable[object] = (), triggers: bool = True, traced: bool = False) -> None:
    """Refuse before the work, not after it. Without `triggers`, none will be written; if `traced`, a trace's files."""
    fix = f"choose another {option('out')}"
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UntrojanError(f"{existing} is not a folder that can be written to; {fix}.")
    files.refuse_overwrite([folder, *_outputs_in(folder, triggers, traced)], inputs)
    if (folder / MANIFEST).exists():
        raise UntrojanError(f"{folder} holds a model; {fix}.")
    if foreign := [path for path in _outputs_in(folder, triggers, traced) if not _is_ours(path)]:
        raise UntrojanError(f"{foreign[0]} is no earlier result of untrojan's and would be replaced; {fix}.")


def clear_folder(folder: Path, inputs: Iterable[object] = (), triggers: bool = True, traced: bool = False) -> None:
    """Remove an earlier result, so that a run that fails leaves no stale verdict."""
    check_folder(folder, inputs, triggers, traced)
    for path in sorted(
        _outputs_in(folder, triggers, traced), key=lambda path: (path.name == RESULT, path.suffix != ".png")
    ):
        path.unlink()


def write_folder(result: Result, folder: Path) -> None:
    scanned = result if isinstance(result, ScanResult) else getattr(result, "scan", None)
    # A result that was read from a file has no triggers to put in the place of those that it came with.
    triggers = scanned is not None and bool(scanned.backdoors or not scanned.findings)
    traced = isinstance(result, TraceResult) and result.suspects is not None
    check_folder(folder, triggers=triggers, traced=traced)
    with files.staged_in(folder, last=RESULT) as draft:
        for rank, finding in enumerate(scanned.findings if scanned else []):
            if finding.backdoor:
                save_backdoor(finding.backdoor, draft / f"{trigger_stem(rank)}.safetensors", recovered=True)
                files.write(draft / f"{trigger_stem(rank)}.png", trigger_png(finding))
        if isinstance(result, TraceResult):
            write_trace_files(result, draft)
        files.write(draft / REPORT, page(result))
        files.write(draft / RESULT, result.as_json(indent=2))
        clear_folder(folder, triggers=triggers, traced=traced)
