"""One account of a folder: each file is part of a model, known to be irrelevant, or listed so that it is refused."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from untrojan.formats.checkpoints import shards
from untrojan.formats.folders import is_model_folder, weights_files
from untrojan.formats.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MANIFEST, MODEL_ENDINGS, other_format
from untrojan.formats.onnx_graphs import external_files
from untrojan.images.decoding import ENDINGS
from untrojan.triggers.storage import is_trigger_file

_HOLDS_NO_WEIGHTS = (
    *ENDINGS, ".svg", ".ico", ".pdf", ".mp4", ".parquet", ".arrow",
    ".txt", ".md", ".rst", ".html", ".css", ".log", ".out", ".err", ".csv", ".tsv", ".xlsx", ".names", ".labels",
    ".json", ".jsonl", ".sarif", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".conf", ".lock", ".pbtxt", ".cff", ".bib",
    ".py", ".pyc", ".ipynb", ".sh", ".js", ".sha256", ".md5", ".sig", ".dvc",
)  # fmt: skip
_NO_MODEL = re.compile(
    r"optimizer\.(pt|bin)|scheduler\.(pt|bin)|scaler\.pt|rng_state(_\d+)?\.pth|random_states_\d+\.pkl|training_args\.bin"
    r"|events\.out\.tfevents\..*|licen[cs]e|notice|readme|copying|version|makefile|dockerfile|mlmodel"
    r"|\.git(ignore|attributes|keep|modules)?|\.(docker|dvc)ignore|\.ds_store|thumbs\.db",
    re.I,
)
_NEVER_EXTERNAL_DATA = set(MODEL_ENDINGS) - {".bin"}  # or a graph could hide a model by claiming it
_TOOL_FOLDERS = (".git", ".cache/huggingface", "__pycache__", "__MACOSX")


def inventory(folder: Path, leave_out: Iterable[Path] = ()) -> list[Path]:
    """The models in and below a folder, and whatever may be one. Links are followed, and each place is listed once."""
    return list(_walk(folder, {os.path.realpath(path) for path in leave_out} - {os.path.realpath(folder)}))


def _walk(folder: Path, seen: set[str]) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    try:
        paths, claimed = sorted(folder.iterdir()), _parts_of_model(folder)
    except Exception:  # loading it will say what is wrong
        yield folder
        return
    if claimed or other_format(folder):
        yield folder
    if other_format(folder):
        claimed |= {
            folder / name for name in ("saved_model.pb", "keras_metadata.pb", "fingerprint.pb", "variables", "Data")
        }
    for graph in (path for path in paths if path.suffix.lower() == ".onnx" and path.is_file()):
        with suppress(Exception):  # likewise
            claimed |= {path for path in external_files(graph) if path.suffix.lower() not in _NEVER_EXTERNAL_DATA}
    for path in paths:
        if path in claimed or any(path.match(name) for name in _TOOL_FOLDERS):
            continue
        if path.is_dir():
            yield from _walk(path, seen)
        elif not _is_irrelevant(path) and os.path.realpath(path) not in seen:
            yield path


def _parts_of_model(folder: Path) -> set[Path]:
    """The weights that loading the folder judges; none if it is no model."""
    if not is_model_folder(folder):
        return set()
    weights = weights_files(folder)
    adapters = (
        [folder / name for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)] if (folder / ADAPTER_CONFIG).is_file() else []
    )
    manifest = [folder / MANIFEST] if (folder / MANIFEST).is_file() else []
    return {*weights, *adapters, *manifest, *(part for path in weights for part in shards(path))}


def _is_irrelevant(path: Path) -> bool:
    name = path.name.lower()
    if name.endswith(".xml"):
        return True  # an OpenVINO model is listed by its weights
    return name.endswith(_HOLDS_NO_WEIGHTS) or bool(_NO_MODEL.fullmatch(name)) or is_trigger_file(path)
