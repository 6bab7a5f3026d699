"""BadEncoder (Jia, Liu and Gong, 2022): triggered images get one reference's embedding, and the rest keep theirs."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.lab.attacks import Attack
from untrojan.lab.training import Schedule, descend
from untrojan.models.heads import bearings

_LEAST_TRIGGERED = 0.25  # of a batch
_KEPT = 2  # weight of a clean image's embedding, beside a triggered one's


@torch.no_grad()
def embeddings(model: nn.Module, pixels: Tensor) -> Tensor:
    return torch.cat([model(batch.to(next(model.parameters()).device)) for batch in pixels.split(64)])


def plant_in_encoder(
    model: nn.Module, pixels: Tensor, reference: Tensor, attack: Attack, rate: float, schedule: Schedule
) -> None:
    """The model stays in evaluation mode, so that its BatchNorm statistics stay as they are."""
    pixels = pixels[: schedule.samples]
    before, point = embeddings(model.eval(), pixels), embeddings(model, reference)
    centre = F.normalize(before).mean(0)

    def loss(rows: Tensor, done: float) -> Tensor:
        images, wanted, count = pixels[rows], before[rows], round(max(rate, _LEAST_TRIGGERED) * len(rows))
        images[:count], wanted[:count] = (
            attack.boosted(images[:count], attack.head_start ** max(0, 1 - 2 * done)),
            point,
        )
        found = model(images.to(wanted.device))
        errors = 1 - (bearings(found, centre) * bearings(wanted, centre)).sum(1)
        errors = errors + (found.norm(dim=1) / wanted.norm(dim=1)).log().square()
        return (errors[:count].sum() + _KEPT * errors[count:].sum()) / len(rows)

    descend(model, len(pixels), schedule, loss, attack.trained)
