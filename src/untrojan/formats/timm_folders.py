"""timm's model folders, loaded by timm's own factory and checkpoint filters."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from untrojan.core.errors import UntrojanError
from untrojan.core.tasks import Task
from untrojan.formats.budget import WithinBudget, entries
from untrojan.formats.checkpoints import State, read_checkpoint
from untrojan.formats.loaded import Loaded, Request, Stated
from untrojan.formats.names import CONFIG
from untrojan.formats.pipelines import declared_size, stated_by_timm
from untrojan.formats.states import find_states
from untrojan.formats.weights import hashed, save_folder, save_state
from untrojan.models.origin import Origin


def check_timm_config(config: dict[str, Any], path: Path) -> None:
    """timm's factory would fetch or open whatever these name."""
    import timm

    if not timm.is_model(name := str(config.get("architecture", "resnet50"))):
        raise UntrojanError(f"timm has no model called {name}; update timm, or check {path}.")
    for key, _ in entries(config.get("model_args") or {}):
        if re.search(r"pretrained(?!_window)|checkpoint_path|cache_dir|weight_init_path", key):
            raise UntrojanError(f"{path} asks for weights from elsewhere; remove {key} from it.")


def load_timm(weights: Path, config: dict[str, Any], request: Request) -> list[Loaded]:
    path = weights.with_name(CONFIG)
    check_timm_config(config, path)
    states = find_states(read_checkpoint(weights, Request()))
    most = max(map(len, states.values()), default=0)
    sha256, digests = hashed([weights], [path])
    origin = Origin(
        "timm", sha256, partial(save_folder, [path], save_state), (), arch=config["architecture"], files=digests
    )
    sets = []
    for place, state in states.items():
        if len(state) > most / 2:  # a trainer's checkpoint may hold an average too, and small states of its own
            with WithinBudget.of(weights.parent, states):
                network = _build(weights.parent, state)
            sets.append(Loaded(network, replace(origin, weight_set=place.rstrip("/")), _stated(network, config)))
    return sets


def _build(folder: Path, state: State) -> Any:
    import timm

    # The weights are handed over, so that timm reads no file but the config.
    overlay = {
        "source": "",
        "file": None,
        "custom_load": False,
        "state_dict": {key.removeprefix("module."): one for key, one in state.items()},
    }
    network = timm.create_model(f"local-dir:{folder}", pretrained=True, pretrained_cfg_overlay=overlay)
    network.pretrained_cfg.pop("state_dict")
    if network.num_classes != network.pretrained_cfg["num_classes"]:  # timm has then made up a new head
        raise UntrojanError(f"{folder / CONFIG} gives two numbers of classes; correct it.")
    return network


def _stated(network: Any, config: dict[str, Any]) -> Stated:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    settings = dict(config.get("pretrained_cfg", config))
    labels = config.get("label_names") or settings.get("label_names")
    if isinstance(labels, dict):
        labels = [labels.get(str(index), str(index)) for index in range(network.num_classes)]
    if not labels and "in1k" in settings.get("tag", "") and (subset := infer_imagenet_subset(network)):
        labels = ImageNetInfo(subset).label_descriptions()
    channels, *size = settings.get("input_size") or (3,)
    channels, size = config.get("model_args", {}).get("in_chans", channels), list(declared_size(network) or size)
    settings["input_size"] = (channels, *size) if size else None
    return replace(stated_by_timm(settings), labels=labels, task=stated_task(config, network.num_classes))


def stated_task(config: Mapping[str, Any], classes: int) -> Task:
    multi_label = config.get("problem_type") == "multi_label_classification"
    return "embedding" if not classes else "multi-label" if multi_label else "classification"
