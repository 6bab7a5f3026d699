"""The trusted model that another was fine-tuned from."""

import re
from collections import Counter
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path

import torch
from torch import Tensor, nn

from untrojan.core import limits
from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.formats.choose_output import choose_output
from untrojan.formats.loaded import Loaded
from untrojan.formats.names import hub_name
from untrojan.formats.pipelines import declared_size
from untrojan.models.classifier import Classifier

_SAME_LAYERS = 0.9  # share of each model's layers that the other must have; the heads may differ


def as_base(name: str, loaded: Loaded, classifier: Classifier) -> Classifier:
    """A classifier of the same pixels as `classifier`, with the base's own normalisation and, if need be, its size."""
    stated, fed = loaded.stated, classifier.preprocessing
    if set_input_size := getattr(loaded.network, "set_input_size", None):  # timm's transformers, as the fine-tune began
        set_input_size(img_size=fed.network_shape[1:])
    fixed = declared_size(loaded.network) or (None if loaded.origin.native else stated.size)
    fed = replace(fed, upsample=fixed[0] if fixed and fixed != fed.network_shape[1:] else fed.upsample)
    if stated.mean and stated.std:
        fed = replace(fed, mean=stated.mean, std=stated.std, bgr=bool(stated.bgr))
    output, _ = choose_output(loaded.network.eval(), torch.rand(3, *fed.network_shape, device="cpu"), None)
    base = Classifier(name, loaded.network, fed, replace(loaded.origin, output=output), classifier.device)
    ours, theirs = (Counter(_shape(weight) for weight in _weights(one).values()) for one in (classifier, base))
    if not theirs or (ours & theirs).total() < min(
        _SAME_LAYERS * (most := max(ours.total(), theirs.total())), most - 2
    ):
        raise UntrojanError(
            f"{name} has another architecture than {classifier.name}, or layers that cannot be read; "
            f"give the model that it was fine-tuned from as {option('base')}."
        )
    return base


def changed_layers(classifier: Classifier, base: Classifier) -> list[str]:
    """The model's convolutions and dense layers whose weights are not the base's."""
    ours, theirs = _weights(classifier), list(_weights(base).values())
    shapes = [[_shape(weight) for weight in weights] for weights in (ours.values(), theirs)]
    blocks = SequenceMatcher(None, shapes[0], shapes[1], autojunk=False).get_matching_blocks()
    partners = {block.a + step: theirs[block.b + step] for block in blocks for step in range(block.size)}
    return [
        name
        for at, (name, weight) in enumerate(ours.items())
        if at not in partners or not torch.allclose(weight.flatten(), partners[at].flatten(), rtol=1e-3, atol=1e-7)
    ]


def named_base(folder: Path) -> str | None:
    """The Hub model that a folder's card or config says it was fine-tuned from."""
    patterns = {
        "README.md": r"^base_model:\s*(?:-\s*)?['\"]?([^\s'\"]+)",
        "config.json": r'"_name_or_path":\s*"([^"]+)"',
    }
    for file, pattern in patterns.items():
        if (folder / file).is_file() and (folder / file).stat().st_size <= limits.TEXT_BYTES:
            found = re.search(pattern, (folder / file).read_text(errors="replace"), re.MULTILINE)
            if found and hub_name(found[1]):
                return found[1]
    return None


def _weights(classifier: Classifier) -> dict[str, Tensor]:
    layers: dict[str, nn.Module] = {name: classifier.network.get_submodule(name) for name in classifier.readable_layers}
    return {name: next(one for one in layer.parameters() if one.ndim > 1) for name, layer in layers.items()}


def _shape(weight: Tensor) -> tuple[int, ...]:
    return tuple(sorted(side for side in weight.shape if side > 1))  # libraries order the sides differently
