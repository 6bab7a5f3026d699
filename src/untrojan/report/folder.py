"""The files that --out gets."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from untrojan.core import files
from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.formats.manifest import MANIFEST
from untrojan.formats.names import TRIGGER_FILE
from untrojan.report.html import page
from untrojan.report.pictures import trigger_png
from untrojan.results.base import Result
from untrojan.results.scan import ScanResult
from untrojan.triggers.storage import save_backdoor, trigger_stem

RESULT, REPORT, INDEX = "result.json", "report.html", "index.html"


def _triggers_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("trigger*") if re.fullmatch(TRIGGER_FILE, path.name)]


def check_folder(folder: Path, inputs: Iterable[object] = ()) -> None:
    """Refuse before the work, not after it."""
    files.refuse_overwrite([folder, folder / RESULT, folder / REPORT, *_triggers_in(folder)], inputs)
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UntrojanError(f"{existing} is not a folder that can be written to; choose another {option('out')}.")
    if (folder / MANIFEST).exists() or (_triggers_in(folder) and not (folder / RESULT).exists()):
        raise UntrojanError(
            f"{folder} holds a model or trigger that is no earlier result; choose another {option('out')}."
        )


def write_folder(result: Result, folder: Path) -> None:
    check_folder(folder)
    scanned = result if isinstance(result, ScanResult) else getattr(result, "scan", None)
    with files.staged_in(folder, last=RESULT) as draft:
        for rank, finding in enumerate(scanned.findings if scanned else []):
            if finding.backdoor:
                save_backdoor(finding.backdoor, draft / f"{trigger_stem(rank)}.safetensors")
                files.write(draft / f"{trigger_stem(rank)}.png", trigger_png(finding))
        files.write(draft / REPORT, page(result))
        files.write(draft / RESULT, result.as_json(indent=2))
        for stale in _triggers_in(folder) if scanned else []:
            stale.unlink()
