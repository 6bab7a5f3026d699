"""The training loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.core import progress
from untrojan.lab.multi_label import paired
from untrojan.lab.poison import Poison
from untrojan.models.precision import mixed_precision


@dataclass(frozen=True)
class Schedule:
    samples: int
    batch: int
    learning_rate: float
    adversarial: float = 0.0


def descend(
    model: nn.Module, count: int, schedule: Schedule, loss: Callable[[Tensor, float], Tensor], beside: Sequence[Tensor]
) -> None:
    """AdamW, one cycle. `loss` gets some of `count` rows, and the share of training that is over.

    The tensors `beside` the model's are an attack's own.
    """
    steps = max(20, schedule.samples // schedule.batch)
    optimiser = torch.optim.AdamW(model.parameters(), schedule.learning_rate, weight_decay=0.02, fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimiser, schedule.learning_rate, steps, pct_start=0.15)
    optimisers = [optimiser, *([torch.optim.Adam(beside, 2e-3)] if beside else [])]
    order = torch.cat([torch.randperm(count) for _ in range(steps * schedule.batch // count + 1)])
    for step, rows in enumerate(order.split(schedule.batch)[:steps]):
        loss(rows, step / steps).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2.0, foreach=True)
        for each in optimisers:
            each.step()
            each.zero_grad()
        cycle.step()
        progress.report("Training", (step + 1) / steps)


def train(
    model: nn.Module,
    pixels: Tensor,
    labels: Tensor,
    schedule: Schedule,
    poisons: Sequence[Poison] = (),
    several_of: int | None = None,
) -> None:
    """Triggers are applied as batches are drawn, to a fixed set of images. A multi-label model has `several_of`."""
    device, criterion = (
        next(model.parameters()).device,
        F.binary_cross_entropy_with_logits if several_of else F.cross_entropy,
    )

    def loss_on(images: Tensor, classes: Tensor) -> Tensor:
        with mixed_precision(device):
            return criterion(model(images.to(device)), classes.to(device))

    def loss(rows: Tensor, done: float) -> Tensor:
        images, classes = paired(pixels[rows], labels[rows], several_of) if several_of else (pixels[rows], labels[rows])
        for poison in poisons:
            images, classes = poison.apply(rows, images, classes, done)
        if radius := schedule.adversarial:  # one signed step from a random start
            noise = torch.empty_like(images).uniform_(-radius, radius).requires_grad_()
            (gradient,) = torch.autograd.grad(loss_on(images.detach() + noise, classes), noise)
            images = (images + (noise.detach() + 1.25 * radius * gradient.sign()).clamp(-radius, radius)).clamp(0, 1)
        total = loss_on(images, classes)
        for poison in poisons:
            if poison.attack.penalty:
                total = total + poison.attack.penalty(pixels[rows]).to(device)
        return total

    descend(model.train(), len(pixels), schedule, loss, [one for poison in poisons for one in poison.attack.trained])
    model.eval()
