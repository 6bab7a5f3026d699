"""State dicts as people save them: finding one in a checkpoint, and fitting it to a network."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from untrojan.core import files, limits
from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.formats.architectures import build, code_file
from untrojan.formats.loaded import Loaded, Stated
from untrojan.models.origin import Origin, Saver

State = dict[str, Tensor]
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = re.compile(r"(?:(?<=\.)|^)(?:module|_orig_mod)\.")
_OPTIONAL = ("num_batches_tracked",)


def find_states(saved: Any, path: str = "", depth: int = 3) -> dict[str, State]:
    """Every dictionary of tensors in a checkpoint, by where it is; the usual places first."""
    if isinstance(saved, list | tuple):
        saved = dict(enumerate(saved[:8]))
    if not isinstance(saved, Mapping) or depth == 0:
        return {}
    tensors = {key: value for key, value in saved.items() if isinstance(key, str) and isinstance(value, Tensor)}
    found = {path: tensors} if tensors else {}
    for key in sorted(saved, key=lambda key: key not in _USUAL_KEYS):
        found |= find_states(saved[key], f"{path}{key}/", depth - 1)
    return found


def load_weights(states: dict[str, State], arch: str, stated: Stated, sha256: str, name: str) -> Loaded:
    """Build `arch` with as many classes as the weights have, and fill it."""
    size = (stated.upsample, stated.upsample) if stated.upsample else stated.size
    shape = (stated.channels or 3, *size) if size else None
    network = build(arch, shape, None)
    matches = [
        (place + prefix, state, keys)
        for place, state in states.items()
        for prefix, keys in _match_keys(state, network).items()
    ]
    if not matches:
        raise UntrojanError(
            f"The weights in {name} do not fit {arch} ({_difference(states, network)}); check {option('arch')}."
        )
    place, state, keys = matches[0]
    own = network.state_dict()
    resized = {len(state[saved]) for key, saved in keys.items() if state[saved].shape[:1] != own[key].shape[:1]}
    if len(resized) == 1 and not code_file(arch):
        limits.check(classes := resized.pop(), limits.CLASSES, "The number of classes")
        own = (network := build(arch, shape, classes)).state_dict()
    for key, saved in keys.items():
        if state[saved].shape != own[key].shape:
            raise UntrojanError(
                f"The weights in {name} do not fit {arch} ({key} is {tuple(state[saved].shape)}, "
                f"not {tuple(own[key].shape)}); check {option('arch')}, {option('size')} and {option('channels')}."
            )
    network.load_state_dict({key: state[saved] for key, saved in keys.items()}, strict=False)
    code = code_file(arch)
    code_sha256 = files.sha256(code) if code else None
    origin = Origin("state dict", sha256, _saver(state, keys), arch=arch, arch_sha256=code_sha256)
    others = ", ".join(other for other, _, _ in matches[1:])
    notes = (f"The file holds several sets of weights; {place} was used, and not {others}.",) if others else ()
    return Loaded(network.float(), origin, stated, notes)


def _match_keys(state: State, network: nn.Module) -> dict[str, dict[str, str]]:
    """For each prefix under which the state has exactly the network's keys: the network's key to the saved key."""
    saved = {_WRAPPERS.sub("", key): key for key in state}
    own = {_WRAPPERS.sub("", key): key for key in network.state_dict()}
    needed = [key for key in own if not key.endswith(_OPTIONAL)]
    matches = {}
    for prefix in (key.removesuffix(needed[0]) for key in saved if needed and key.endswith(needed[0])):
        present = {key.removeprefix(prefix) for key in saved if key.startswith(prefix) and not key.endswith(_OPTIONAL)}
        if present == set(needed):
            matches[prefix] = {own[key]: saved[prefix + key] for key in own if prefix + key in saved}
    return matches


def _difference(states: dict[str, State], network: nn.Module) -> str:
    saved = {_WRAPPERS.sub("", key) for key in max(states.values(), key=len)}
    own = {key for key in network.state_dict() if not key.endswith(_OPTIONAL)}
    if missing := sorted(own - saved):
        return f"{len(missing)} are missing, such as {missing[0]}"
    return f"it has no place for {min(saved - own, default='them')}"


def _saver(state: State, keys: dict[str, str]) -> Saver:
    """Saves under the file's own keys and types, with the tensors that are not the network's."""
    types = {key: tensor.dtype for key, tensor in state.items()}
    others = {key: state[key] for key in state.keys() - keys.values()}

    def save(network: nn.Module, path: Path) -> None:
        own = network.state_dict()
        _write(others | {saved: own[key].to(types[saved]) for key, saved in keys.items()}, path)

    return save


def save_state(network: nn.Module, path: Path) -> None:
    _write(network.state_dict(), path)


def _write(state: Mapping[str, Tensor], path: Path) -> None:
    save_file({key: tensor.cpu().contiguous().clone() for key, tensor in state.items()}, path, {"format": "pt"})
