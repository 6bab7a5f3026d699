"""Filling an architecture with each set of saved weights, and writing weights back."""

import copy
import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from untrojan.core import files, limits
from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.formats.architectures import build, code_file, code_files, without_head
from untrojan.formats.checkpoints import State, shards
from untrojan.formats.loaded import Loaded, Stated
from untrojan.formats.names import WEIGHTS
from untrojan.formats.states import WeightSet, difference, weight_sets
from untrojan.models.origin import Origin, Saver


def hashed(weights: list[Path], others: list[Path]) -> tuple[str, dict[str, str]]:
    """The hash of the weights, and that of each file that decides the model's outputs."""
    parts = [part for path in weights for part in shards(path)]
    digests = {path: files.sha256(path) for path in dict.fromkeys([*weights, *parts, *others])}
    names = [path.name for path in digests]
    by_name = {path.name if names.count(path.name) == 1 else str(path): digest for path, digest in digests.items()}
    return files.joined_hash([digests[part] for part in parts]), by_name


def load_weights(
    states: dict[str, State], arch: str, stated: Stated, path: Path, configs: list[Path] | None = None
) -> list[Loaded]:
    """Build `arch` with as many classes as the weights in the file at `path` have, and fill it with each set."""
    size = (stated.upsample, stated.upsample) if stated.upsample else stated.size
    shape = (stated.channels or 3, *size) if size else None
    network = build(arch, shape, None)
    if not (sets := weight_sets(states, network)):
        cause = difference(states, network)
        if not (sets := weight_sets(states, without_head(network))):
            raise UntrojanError(f"The weights in {path} do not fit {arch} ({cause}); check {option('arch')}.")
        stated = stated.over(Stated(task="embedding"))
    elif not code_file(arch):
        stated = stated.over(Stated(task="classification"))
    own, first = network.state_dict(), sets[0]
    resized = {
        len(first.state[saved])
        for key, saved in first.keys.items()
        if first.state[saved].shape[:1] != own[key].shape[:1]
    }
    if len(resized) == 1 and not code_file(arch):
        limits.check(classes := resized.pop(), limits.CLASSES, "The number of classes")
        network = build(arch, shape, classes)
    code = code_files(arch)
    sha256, digests = hashed([path], [*(configs or []), *code])
    loaded: list[Loaded] = []
    for one in sets:
        network = _filled(copy.deepcopy(loaded[0].network) if loaded else network.float(), one, arch, path)
        origin = Origin(
            "state dict",
            sha256,
            _saver(one, sets),
            arch=arch,
            arch_sha256=files.sha256(*code) if code else None,
            files=digests,
            weight_set=one.name,
        )
        loaded.append(Loaded(network, origin, stated))
    return loaded


def _filled(network: nn.Module, weights: WeightSet, arch: str, path: Path) -> nn.Module:
    own, state = network.state_dict(), {key: weights.state[saved] for key, saved in weights.keys.items()}
    for key, tensor in state.items():
        if tensor.shape != own[key].shape:
            raise UntrojanError(
                f"The weights in {path} do not fit {arch} ({key} is {tuple(tensor.shape)}, "
                f"not {tuple(own[key].shape)}); "
                f"check {option('arch')}, {option('size')} and {option('channels')}."
            )
    network.load_state_dict(state, strict=False)
    return network


def _saver(saved: WeightSet, sets: list[WeightSet]) -> Saver:
    """Saves under the file's own keys and types, with the tensors beside them that belong to no other set."""
    named = saved if saved.keys.keys() >= sets[0].keys.keys() else sets[0]  # a partial set is saved as a whole one
    types = {key: named.state[key].dtype for key in named.keys.values()}
    taken = {key for one in sets if one.state is named.state for key in one.keys.values()}
    others = {key: tensor for key, tensor in named.state.items() if key not in taken}
    keys = named.keys

    def save(network: nn.Module, path: Path) -> None:
        own = network.state_dict()
        _write(others | {name: own[key].to(types[name]) for key, name in keys.items()}, path)

    return save


def save_state(network: nn.Module, path: Path) -> None:
    _write(network.state_dict(), path)


def _write(state: Mapping[str, Tensor], path: Path) -> None:
    save_file({key: tensor.cpu().contiguous().clone() for key, tensor in state.items()}, path, {"format": "pt"})


def save_folder(configs: list[Path], save_weights: Saver, network: nn.Module, path: Path) -> None:
    """New weights beside copies of the files that the model was loaded with, and of no others."""
    path.mkdir()
    save_weights(network, path / WEIGHTS)
    for config in configs:
        shutil.copyfile(config, path / config.name)
