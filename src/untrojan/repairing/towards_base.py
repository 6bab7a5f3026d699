"""Moving a fine-tuned model back towards its trusted base, which has no backdoor."""

from difflib import SequenceMatcher
from functools import partial

import torch
from torch import Tensor

from untrojan.inversion.objectives import objective_of
from untrojan.inversion.subject import Sample
from untrojan.models.classifier import Classifier

_SHARES = (0.7, 0.5, 0.3, 0.15)  # of the way
_LEAST_AGREEMENT = 0.7  # beyond chance; training wins back the rest
_RELATED = 0.3  # cosine of two weights, one of which grew out of the other
_MOST_UNPAIRED = 0.1  # share of the tensors; a head is new


def towards_base(original: Classifier, clean: Sample) -> tuple[Classifier, float]:
    """A copy that has gone as much of the way as its answers to these images allow, and that share."""
    outputs = original.bare.logits(clean.pixels) if original.head else clean.logits
    objective = objective_of(original.bare, outputs)
    chance = objective.likeness(outputs[:, None], outputs).mean()
    for share in _SHARES if original.base and (partners := _partners(original, original.base)) else ():
        moved = original.edited(partial(_move, partners, share))
        agreement = objective.likeness(moved.bare(clean.pixels), outputs).mean()
        if agreement >= chance + _LEAST_AGREEMENT * (1 - chance):
            return moved, share
    return original, 0.0


@torch.no_grad()
def _move(partners: dict[str, Tensor], share: float, draft: Classifier) -> None:
    for name, tensor in _tensors(draft).items():
        if name in partners:
            tensor.lerp_(partners[name].to(tensor), share)


def _tensors(classifier: Classifier) -> dict[str, Tensor]:
    state = classifier.network.state_dict()
    return {name: one for name, one in state.items() if isinstance(one, Tensor) and one.is_floating_point()}


def _partners(classifier: Classifier, base: Classifier) -> dict[str, Tensor]:
    """The base's tensor for each of the model's; none where the two are stored differently, as after an export."""
    ours, theirs = _tensors(classifier), list(_tensors(base).values())
    names, shapes = list(ours), [[one.shape for one in tensors] for tensors in (ours.values(), theirs)]
    blocks = SequenceMatcher(None, shapes[0], shapes[1], autojunk=False).get_matching_blocks()
    paired = {names[block.a + step]: theirs[block.b + step] for block in blocks for step in range(block.size)}
    strangers = {
        name.rpartition(".")[0]
        for name, one in paired.items()
        if one.ndim > 1 and torch.cosine_similarity(one.flatten(), ours[name].flatten(), 0) < _RELATED
    }
    paired = {name: one for name, one in paired.items() if name.rpartition(".")[0] not in strangers}
    most = max(len(ours), len(theirs))
    return paired if most - len(paired) <= max(2, _MOST_UNPAIRED * most) else {}
