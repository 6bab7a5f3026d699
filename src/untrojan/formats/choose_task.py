"""What a network's outputs stand for, where its files do not say."""

import torch
from torch import Tensor, nn

from untrojan.core.options import option
from untrojan.core.tasks import Task
from untrojan.formats.choose_output import DENSE, EMBEDDINGS
from untrojan.models.outputs import Calls, named_outputs

_NARROWEST_UNIT, _NARROWEST = 32, 128  # embeddings of unit length, and others
_IMAGENET = (1000, 1001)


@torch.no_grad()
def choose_task(network: nn.Module, sample: Tensor, output: str, native: bool) -> tuple[Task, list[str]]:
    """With a note, unless it is a classifier."""
    with Calls(DENSE) as dense, Calls(("sigmoid",)) as sigmoids:
        rows = named_outputs(network(sample))[output].reshape(len(sample), -1).float()
    width, bounded = rows.shape[1], bool(rows.min() >= 0 and rows.max() <= 1)
    shares = any((one.sum(1) - 1).abs().max() < 0.05 for one in (rows, rows.exp()))
    squashed = any(one.numel() == rows.numel() and torch.equal(one.reshape_as(rows), rows) for _, one in sigmoids.seen)
    # In a converted or scripted graph no call need be seen, and only a final ReLU betrays features.
    headless = (
        not any(one.numel() == rows.numel() for _, one in dense.seen) if native else rows.min() >= 0 and not bounded
    )
    unit = width >= _NARROWEST_UNIT and bool((rows.norm(dim=1) - 1).abs().max() < 1e-3)
    wide = width >= _NARROWEST and width not in _IMAGENET
    signs: dict[tuple[Task, str], bool] = {
        ("multi-label", "ends in a sigmoid for each label"): width > 1 and squashed,
        ("embedding", f"calls its output {output}"): output in EMBEDDINGS,
        ("embedding", "gives vectors of unit length"): unit and not shares,
        ("embedding", "ends in no dense layer"): wide and bool(headless) and not shares,
    }
    for (task, sign), holds in signs.items():
        if holds:
            return task, [f"The model {sign}, so its task was taken to be {task}; give {option('task')} if it is not."]
    return "classification", []
