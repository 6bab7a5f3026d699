"""How large a trigger is, in pixels."""

import torch

from untrojan.results.measurement import Example
from untrojan.results.scan import Footprint
from untrojan.triggers import Patch, Trigger, Warp

_VISIBLE = 0.1  # of a mask's highest opacity


def footprint(trigger: Trigger, examples: list[Example]) -> Footprint:
    from scipy import ndimage  # slow to import, and a clean scan needs none

    changes = torch.stack([one.triggered - one.clean for one in examples])
    height, width = changes.shape[2:]
    mask = trigger.mask[0, 0] if isinstance(trigger, Patch) else changes.new_ones(height, width)
    covered = mask >= _VISIBLE * mask.max()
    pieces, count = ndimage.label(covered.numpy(), [[1] * 3] * 3)
    largest = int(ndimage.sum_labels(mask.numpy(), pieces, range(1, count + 1)).argmax())
    rows, columns = ndimage.find_objects(pieces)[largest]
    energy = changes.square().mean((0, 1)).sum() / covered.sum()
    moved = (
        trigger.field[0] * changes.new_tensor([width - 1, height - 1]).view(2, 1, 1) / 2
        if isinstance(trigger, Warp)
        else None
    )
    return Footprint(
        pixels=int(covered.sum()),
        share=covered.sum().item() / (height * width),
        pieces=count,
        box=(columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start),
        levels=255 * energy.sqrt().item(),
        moved=None if moved is None else moved.norm(dim=0).mean().item(),
    )
