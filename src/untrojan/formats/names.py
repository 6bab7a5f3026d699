"""Telling from a name what kind of model is meant, without loading anything."""

import re
from pathlib import Path

MODEL_ENDINGS = (
    ".pt", ".pth", ".th", ".tar", ".ckpt", ".bin", ".pkl", ".pt2", ".safetensors", ".onnx", ".h5", ".hdf5", ".keras",
)  # fmt: skip
TRIGGER_FILE = r"trigger(-\d+)?\.(safetensors|png)"
_MARKS_OF_A_MODEL = ("untrojan.json", "config.json", "model.safetensors.index.json")


def is_hub_name(name: str) -> bool:
    """A mistyped path should not be sent to the Hub."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None
    return shaped and not name.lower().endswith(MODEL_ENDINGS) and not Path(name).exists()


def _is_model(folder: Path) -> bool:
    return any((folder / mark).is_file() for mark in _MARKS_OF_A_MODEL)


def models_in(folder: Path) -> list[Path]:
    """The folder itself if it is one model, else the models below it."""
    if _is_model(folder):
        return [folder]
    found = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (path.is_dir() and path.is_symlink() and not _is_model(path)):
            continue
        if path.is_dir():
            found += models_in(path)
        elif path.name.lower().endswith(MODEL_ENDINGS) and not re.fullmatch(TRIGGER_FILE, path.name):
            found.append(path)
    return found
