"""A PyTorch checkpoint or safetensors file that stands alone."""

import copy
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.formats import backdoorbench
from untrojan.formats.architectures import WITH_TRAINING_HEADS
from untrojan.formats.checkpoints import Inert, read_checkpoint
from untrojan.formats.loaded import Loaded, Request, Stated
from untrojan.formats.pipelines import stated_by, stated_by_timm
from untrojan.formats.states import find_states, walk, weight_sets
from untrojan.formats.weights import hashed, load_weights, save_state
from untrojan.models.origin import Origin
from untrojan.models.preprocessing import PRESETS
from untrojan.models.wrappers import FixedBatch

_WEIGHTS_ONLY = "Only the weights of the pickled module were read and judged. Its own code was neither run nor checked."
_TRANSFORM_INPUT = "The network rescales its input (transform_input), as torchvision's pretrained ones do."


def load_torch_file(path: Path, request: Request) -> list[Loaded]:
    saved = read_checkpoint(path, request)
    if isinstance(saved, dict) and backdoorbench.is_result(saved):
        return backdoorbench.load_result(saved, request, path)
    parts = dict(walk(saved))
    modules = {place: part for place, part in parts.items() if isinstance(part, nn.Module) and part.state_dict()}
    if modules or isinstance(saved, nn.Module):
        return _pickled_modules(modules or {"": saved}, parts, path)
    if not (states := find_states(saved)):
        raise UntrojanError(f"{path} holds no weights; give a checkpoint with a state dict in it.")
    if request.arch is None:
        raise UntrojanError(
            f"{path} holds weights but no architecture; "
            f"add {option('arch')}, as timm:NAME, torchvision:NAME or FILE.py:FACTORY."
        )
    stated = request.stated.over(_stated_by_library(request.arch, request.stated))
    notes = (
        (_WEIGHTS_ONLY,) if any(isinstance(part, Inert) and "_modules" in vars(part) for part in parts.values()) else ()
    )
    sets = load_weights(states, request.arch, stated, path)
    if request.arch.removeprefix("torchvision:").partition(".")[0] in WITH_TRAINING_HEADS and _is_imagenet(stated):
        notes = (*notes, _TRANSFORM_INPUT)  # type: ignore[assignment]
        for one in sets:
            one.network.transform_input = True  # type: ignore[assignment]
    return [replace(one, notes=notes) for one in sets]


def _pickled_modules(modules: dict[str, nn.Module], parts: dict[str, object], path: Path) -> list[Loaded]:
    """Each module, and the first one again with each state dict that was saved beside it."""
    networks = {
        place.rstrip("/"): (module.module if isinstance(module, nn.DataParallel) else module).float()
        for place, module in modules.items()
    }
    first = next(iter(networks.values()))
    beside = (
        {place: state for place, state in find_states(parts[""]).items() if place not in modules}
        if len(parts) > 1
        else {}
    )
    for one in weight_sets({"": first.state_dict()} | beside, first)[1:] if beside else ():
        networks[one.name] = copy.deepcopy(first)
        networks[one.name].load_state_dict({key: one.state[saved] for key, saved in one.keys.items()}, strict=False)
    sha256, digests = hashed([path], [])
    origin = Origin("pickled module", sha256, save_state, files=digests)
    opaque = torch.jit.ScriptModule | FixedBatch
    return [
        Loaded(network, replace(origin, weight_set=name, native=not isinstance(network, opaque)), Stated())
        for name, network in networks.items()
    ]


def _is_imagenet(stated: Stated) -> bool:
    return stated.mean is not None and tuple(round(one, 3) for one in stated.mean) == PRESETS["ImageNet"][0]


def _stated_by_library(arch: str, given: Stated) -> Stated:
    """An architecture with a weights tag is fed as those weights are."""
    library, _, name = arch.partition(":")
    if library == "timm" and "." in name:
        import timm

        return stated_by_timm(timm.get_pretrained_cfg(name).to_dict()) if timm.is_model(name) else Stated()
    if library == "torchvision":
        from torchvision import models

        name, _, tag = name.partition(".")
        if name in models.list_models(models):
            stated = stated_by(models.get_model_weights(name)[tag or "IMAGENET1K_V1"].transforms())
            # With no tag, torchvision's own size and normalisation show that its resizing is meant too.
            return stated if tag or (given.size == stated.size and _is_imagenet(given)) else Stated()
    return Stated()
