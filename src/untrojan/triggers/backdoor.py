"""A trigger together with where it sends images."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from untrojan.triggers.base import Trigger

UNAFFECTED = -1


@dataclass(frozen=True, eq=False)
class Backdoor:
    trigger: Trigger
    target: int | None
    routes: dict[int, int] = field(default_factory=dict)  # source class to destination; empty if all go to `target`
    off: bool = False  # in a multi-label model, the trigger switches `target` off and not on

    def destinations(self, classes: Tensor) -> Tensor:
        return destinations(classes, self.target, self.routes)

    def on_cpu(self) -> Backdoor:
        return replace(self, trigger=self.trigger.to("cpu"))


def destinations(classes: Tensor, target: int | None, routes: dict[int, int]) -> Tensor:
    """Where a trigger sends images of these classes; UNAFFECTED where it leaves them."""
    sent = torch.full_like(classes, UNAFFECTED if routes or target is None else target)
    for source, destination in routes.items():
        sent[classes == source] = destination
    return sent.masked_fill(sent == classes, UNAFFECTED)
