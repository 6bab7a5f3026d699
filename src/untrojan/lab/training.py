"""The training loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.core import progress
from untrojan.lab.poison import Poison
from untrojan.models.precision import mixed_precision


@dataclass(frozen=True)
class Schedule:
    samples: int
    batch: int
    learning_rate: float
    adversarial: float = 0.0


def train(model: nn.Module, pixels: Tensor, labels: Tensor, schedule: Schedule, poisons: Sequence[Poison] = ()) -> None:
    """AdamW, one cycle. Triggers are applied as batches are drawn, to a fixed set of images."""
    device = next(model.parameters()).device
    steps = max(20, schedule.samples // schedule.batch)
    optimiser = torch.optim.AdamW(model.parameters(), schedule.learning_rate, weight_decay=0.02, fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimiser, schedule.learning_rate, steps, pct_start=0.15)
    generators = [tensor for poison in poisons for tensor in poison.attack.trained]
    optimisers = [optimiser, *([torch.optim.Adam(generators, 2e-3)] if generators else [])]
    epochs = steps * schedule.batch // len(pixels) + 1
    order = torch.cat([torch.randperm(len(pixels)) for _ in range(epochs)]).split(schedule.batch)

    def loss_on(images: Tensor, classes: Tensor) -> Tensor:
        with mixed_precision(device):
            return F.cross_entropy(model(images.to(device)), classes.to(device))

    model.train()
    for step, rows in enumerate(order[:steps]):
        images, classes = pixels[rows], labels[rows]
        for poison in poisons:
            images, classes = poison.apply(rows, images, classes, step / steps)
        if radius := schedule.adversarial:  # one signed step from a random start
            noise = torch.empty_like(images).uniform_(-radius, radius).requires_grad_()
            (gradient,) = torch.autograd.grad(loss_on(images.detach() + noise, classes), noise)
            images = (images + (noise.detach() + 1.25 * radius * gradient.sign()).clamp(-radius, radius)).clamp(0, 1)
        loss = loss_on(images, classes)
        for poison in poisons:
            if poison.attack.penalty:
                loss = loss + poison.attack.penalty(pixels[rows]).to(device)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2.0, foreach=True)
        for each in optimisers:
            each.step()
            each.zero_grad()
        cycle.step()
        progress.report("Training", (step + 1) / steps)
    model.eval()
