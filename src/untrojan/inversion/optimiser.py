"""Gradient search for the smallest trigger that reaches each aim, all aims in one batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from untrojan.inversion.spaces import Space
from untrojan.inversion.subject import Subject
from untrojan.triggers import Patch, Trigger

GOAL = 0.8  # the success at which a trigger's size is measured


@dataclass(frozen=True)
class Attempts:
    """K searches under way."""

    aims: Tensor  # [K, classes]
    triggers: Trigger
    radius: Tensor  # [K], the size allowed
    success: Tensor  # [K], of late, on images not stepped on just before
    size: Tensor  # [K], the size at which success would be GOAL

    @classmethod
    def begin(cls, aims: Tensor, triggers: Trigger, radius: float | Tensor) -> Attempts:
        radii = torch.ones(len(aims)) * radius
        return cls(aims, triggers, radii, torch.zeros(len(aims)), radii)

    def __getitem__(self, rows: Tensor | slice) -> Attempts:
        return Attempts(*(part[rows] for part in vars(self).values()))

    def smallest(self, count: int) -> Attempts:
        return self[self.size.argsort(stable=True)[:count]]


def refine(
    subject: Subject,
    space: Space,
    attempts: Attempts,
    steps: int,
    images: int,
    bounds: tuple[float, float] | None,
    step_size: tuple[float, float] = (1.0, 0.3),
) -> Attempts:
    """Climb towards each aim, while shrinking triggers that succeed and growing those that fail, within `bounds`.

    Without bounds, each keeps its size.
    """
    triggers, radius = attempts.triggers, attempts.radius
    rows = subject.draw(attempts.aims, steps * images).unflatten(1, (steps, images))
    wanted = subject.objective.wanted(attempts.aims, subject.search.logits).gather(1, rows.flatten(1)).view_as(rows)
    momentum = {name: torch.zeros_like(value) for name, value in triggers.tensors().items()}
    radii, successes = [], []
    for step in range(steps):
        now = step_size[0] * (step_size[1] / step_size[0]) ** (step / steps)
        margin, gradients = _gradients(subject, triggers, rows[:, step], wanted[:, step])
        success = (4 * margin).sigmoid().mean(1)
        radii.append(radius)
        successes.append(success)
        for name, gradient in gradients.items():
            norm = gradient.flatten(1).norm(dim=1).view(-1, *[1] * (gradient.ndim - 1))
            momentum[name] = 0.6 * momentum[name] + gradient / (norm + 1e-20)
        if bounds:
            miss = GOAL - success
            radius = (radius * (now * miss * torch.where(miss > 0, 0.35, 0.35 + 3 * miss.abs())).exp()).clamp(*bounds)
        triggers = space.step(triggers, momentum, radius, now)
    late = slice(-max(2, steps // 3), None)
    success, size = torch.stack(successes[late]).mean(0), torch.stack(radii[late]).log().mean(0).exp()
    return Attempts(attempts.aims, triggers, radius, success, size * (1.5 * (GOAL - success)).exp())


def _gradients(subject: Subject, triggers: Trigger, rows: Tensor, wanted: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Each image's margin towards its destination, and the gradient that raises it."""
    leaves = triggers.map(lambda value: value.detach().requires_grad_())
    clean = subject.search.pixels[rows.flatten()]
    triggered = leaves.each(rows.shape[1])(clean)
    margin, gradient = subject.objective.ascent(subject.classifier, triggered, subject.search.logits[rows], wanted)
    if isinstance(triggers, Patch):
        return margin, _patch_gradients(triggers, clean.unflatten(0, rows.shape), gradient.unflatten(0, rows.shape))
    tensors = leaves.tensors()
    gradients = torch.autograd.grad(
        (triggered * gradient).sum(), list(tensors.values())
    )  # grad_outputs would import SymPy
    return margin, dict(zip(tensors, gradients, strict=True))


def _patch_gradients(patches: Patch, clean: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    """Colours are learnt under transparent pixels too, so that each is ready when its pixel is worth covering."""
    return {"pattern": gradient.sum(1), "mask": (gradient * (patches.pattern[:, None] - clean)).sum((1, 2))[:, None]}
