"""Model folders: which files belong to the model, and which library loads them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.formats.architectures import code_file
from untrojan.formats.budget import WithinBudget, read_config
from untrojan.formats.checkpoints import read_checkpoint
from untrojan.formats.loaded import Loaded, Request, Stated, refuse_code
from untrojan.formats.manifest import Manifest
from untrojan.formats.names import ADAPTER_CONFIG, CONFIG, FOLDER_WEIGHTS, MANIFEST, WEIGHTS
from untrojan.formats.states import find_states
from untrojan.formats.timm_folders import load_timm
from untrojan.formats.torch_files import load_torch_file
from untrojan.formats.transformers_folders import load_transformers, load_with_adapter
from untrojan.formats.weights import load_weights, save_folder


def _config(folder: Path) -> dict:
    return read_config(folder / CONFIG) if (folder / CONFIG).is_file() else {}


def is_model_folder(folder: Path) -> bool:
    """Whether the folder says how its weights are loaded."""
    marks = (MANIFEST, CONFIG, ADAPTER_CONFIG, *(name for name in FOLDER_WEIGHTS if name.endswith(".json")))
    return any((folder / name).is_file() for name in marks)


def weights_files(folder: Path) -> list[Path]:
    """Those that a library would load from this folder, the one it prefers first."""
    config = _config(folder)
    named = [Path(config["transformers_weights"]).name] if config.get("transformers_weights") else []
    if named and not (named == [config["transformers_weights"]] and (folder / named[0]).is_file()):
        raise UntrojanError(f"{folder / CONFIG} names weights that do not lie beside it; correct transformers_weights.")
    return [folder / name for name in dict.fromkeys([*named, *FOLDER_WEIGHTS]) if (folder / name).is_file()]


def load_folder(folder: Path, request: Request, first: Path | None = None) -> list[Loaded]:
    """Every set of weights that a library may load from the folder; `first` before the others."""
    paths = sorted(weights_files(folder), key=lambda path: path != first)
    if not paths and not (folder / ADAPTER_CONFIG).is_file():
        raise UntrojanError(f"{folder} holds no {WEIGHTS}; give a model's own folder, or the checkpoint file in it.")
    sets = [
        replace(one, origin=replace(one.origin, weight_set=_set_name(path, one, len(found))))
        for path in paths
        for found in [_load(path, request)]
        for one in found
    ]
    if not (folder / ADAPTER_CONFIG).is_file():
        return sets
    if not paths and not request.base:
        needed = read_config(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "the model it was trained on"
        raise UntrojanError(f"{folder} holds only an adapter; add {option('base')}, naming {needed}.")
    base = folder if paths or not request.base else request.base()
    if "model_type" not in _config(base) or not weights_files(base):
        raise UntrojanError(
            f"The adapter in {folder} can be applied only to a transformers model, which {base} is not."
        )
    # Where peft is not installed, transformers loads the folder without its adapter, so both are judged.
    return [*load_with_adapter(folder, weights_files(base)[0], request), *sets]


def _set_name(path: Path, loaded: Loaded, sets: int) -> str:
    return path.name if sets == 1 else f"{path.name}:{loaded.origin.weight_set}"


def _load(weights: Path, request: Request) -> list[Loaded]:
    config = _config(weights.parent)
    if (weights.parent / MANIFEST).is_file():
        return _load_planted(weights, request)
    if "model_type" in config:
        return [load_transformers(weights, request)]
    if "architecture" in config:
        return load_timm(weights, config, request)
    return load_torch_file(weights, request)


def _load_planted(weights: Path, request: Request) -> list[Loaded]:
    folder = weights.parent
    manifest = Manifest.model_validate(read_config(folder / MANIFEST))
    arch, kept = request.arch or manifest.arch, [folder / MANIFEST]
    if not request.arch and code_file(arch):
        if not request.trust_code:
            raise refuse_code(folder, "its architecture as a Python file")
        arch = f"{folder / 'arch.py'}:{arch.rpartition(':')[2]}"
        kept.append(folder / "arch.py")
    known = manifest.preprocessing
    channels, height, width = known.geometry.shape
    stated = Stated(
        known.mean, known.std, (height, width), channels, manifest.labels, upsample=known.upsample, task=manifest.task
    )
    states = find_states(read_checkpoint(weights, Request()))
    with WithinBudget.of(folder, states):
        sets = load_weights(states, arch, stated, weights, kept)
    return [
        replace(
            one,
            origin=replace(
                one.origin, format="untrojan folder", save=partial(save_folder, kept, one.origin.save), suffixes=()
            ),
        )
        for one in sets
    ]
