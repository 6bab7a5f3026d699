"""How firmly logits hold a class."""

import torch
from torch import Tensor

AWAY = -2  # as a destination: any class but the image's own


def margins(logits: Tensor, own: Tensor, wanted: Tensor) -> Tensor:
    """By how much each image has reached its destination; negative where it has not."""
    away = wanted == AWAY
    index = wanted.where(~away, own).clamp(min=0)[..., None]
    margin = logits.gather(-1, index)[..., 0] - logits.scatter(-1, index, -torch.inf).amax(-1)
    return margin.where(~away, -margin)


def all_log_odds(logits: Tensor) -> Tensor:
    """Of every class. Unlike its probability, they do not saturate on confident images."""
    total, top = logits.logsumexp(-1, keepdim=True), logits.argmax(-1, keepdim=True)
    rest = total + torch.log1p(-(logits - total).exp().clamp(max=0.6))  # exact for all but the top class
    return logits - rest.scatter(-1, top, logits.scatter(-1, top, -torch.inf).logsumexp(-1, keepdim=True))


def log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    """Of each image's class."""
    return all_log_odds(logits).gather(1, classes[:, None])[:, 0]
