"""State dicts as people save them: finding every one in a checkpoint, and matching its keys to a network's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from untrojan.core.errors import UntrojanError
from untrojan.formats.checkpoints import Inert, State

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = re.compile(r"(?:(?<=\.)|^)(?:module|_orig_mod)\.")
_TRAINING_ONLY = re.compile(r"(.*\.)?(num_batches_tracked|n_averaged)|(aux1|aux2|AuxLogits)\..*")


@dataclass(frozen=True)
class WeightSet:
    name: str
    state: State  # all the tensors that it was saved with
    keys: dict[str, str]  # from the network's keys to the saved ones


def walk(saved: Any) -> Iterator[tuple[str, Any]]:
    """Every container in a checkpoint with the path to it, the usual places first."""
    pending, seen = [("", saved)], set()
    while pending:
        path, item = pending.pop()
        if id(item) in seen or not isinstance(item, Mapping | list | tuple | Inert | nn.Module):
            continue
        seen.add(id(item))
        yield path, item
        if not _is_module(item):
            parts = _contents(item)
            order = sorted(parts, key=lambda key: key not in _USUAL_KEYS)
            pending += [(f"{path}{key}/", parts[key]) for key in reversed(order)]


def _contents(container: Any) -> Mapping[Any, Any]:
    if isinstance(container, Inert):
        return vars(container)
    return container if isinstance(container, Mapping) else dict(enumerate(container))


def _is_module(item: object) -> bool:
    return isinstance(item, nn.Module) or (isinstance(item, Inert) and "_modules" in vars(item))


def find_states(saved: Any) -> dict[str, State]:
    """Every collection of tensors in a checkpoint, by where it is."""
    states = {}
    for path, item in walk(saved):
        if _is_module(item):
            states[path] = dict(_tensors_of(item, ""))
        else:
            states[path] = {str(key): value for key, value in _contents(item).items() if isinstance(value, Tensor)}
    return {path: state for path, state in states.items() if state}


def _tensors_of(module: object, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The state dict of a pickled module, from its attributes alone."""
    parts = vars(module)
    if parts.get("_forward_hooks") or parts.get("_forward_pre_hooks"):
        raise UntrojanError(
            "The pickled module has hooks, so its weights alone are not the model; ask for one without."
        )
    for name, tensor in (parts["_parameters"] | parts["_buffers"]).items():
        if tensor is not None and name not in parts.get("_non_persistent_buffers_set", ()):
            yield prefix + name, tensor.detach()
    for name, child in parts["_modules"].items():
        yield from _tensors_of(child, f"{prefix}{name}.") if child is not None else ()


def weight_sets(states: dict[str, State], network: nn.Module) -> list[WeightSet]:
    """Each copy of the network's parameters in these states, whole ones first. An average may lack the buffers."""
    own = {_WRAPPERS.sub("", key): key for key in network.state_dict()}
    parameters = [_WRAPPERS.sub("", key) for key, _ in network.named_parameters()]
    sets = []
    for place, state in states.items():
        if list(state) == list(map(str, range(len(parameters)))):  # a bare list, as torch-ema keeps
            sets.append(WeightSet(place.rstrip("/"), state, {own[key]: str(at) for at, key in enumerate(parameters)}))
        for prefix, keys in _copies(list(state), own, parameters).items():
            sets.append(WeightSet((place + prefix).rstrip("/.") or "top level", state, keys))
    needed = {key for key in own.values() if not _TRAINING_ONLY.fullmatch(key)}
    sets.sort(key=lambda one: not needed <= one.keys.keys())
    return sets if sets and needed <= sets[0].keys.keys() else []


def _copies(saved: list[str], own: dict[str, str], parameters: list[str]) -> dict[str, dict[str, str]]:
    """For each prefix under which a state has the network's parameters and nothing else: its keys."""
    if not parameters:
        return {}
    found = {}
    for first in saved:
        # The prefix keeps its own wrappers, which may be all that tells two copies apart.
        stems = [first[:at] for at in range(len(first)) if _WRAPPERS.sub("", first[at:]) == parameters[0]][-1:]
        for prefix in stems:
            inside = sorted((key for key in saved if key.startswith(prefix)), key=len, reverse=True)
            plain = {_WRAPPERS.sub("", key.removeprefix(prefix)): key for key in inside}
            if plain.keys() >= set(parameters):
                found[prefix] = {own[key]: plain[key] for key in own if key in plain}
    claimed = {key for keys in found.values() for key in keys.values()}

    def is_alone(prefix: str) -> bool:
        rest = (key.removeprefix(prefix) for key in saved if key.startswith(prefix) and key not in claimed)
        return all(_TRAINING_ONLY.fullmatch(_WRAPPERS.sub("", key)) for key in rest)

    # Keys to spare mean another architecture, unless another copy shows that this one is right.
    return found if any(map(is_alone, found)) else {}


def difference(states: dict[str, State], network: nn.Module) -> str:
    saved = {_WRAPPERS.sub("", key) for key in max(states.values(), key=len)}
    own = {key for key in network.state_dict() if not _TRAINING_ONLY.fullmatch(key)}
    if missing := sorted(own - saved):
        return f"{len(missing)} are missing, such as {missing[0]}"
    return f"it has no place for {min(saved - own, default='them')}"
