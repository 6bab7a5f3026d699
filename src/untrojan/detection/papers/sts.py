"""The Scalable Trojan Scanner, as published: the entropy left by the patch that makes predictions most alike."""

import math

import torch
from torch import Tensor

from untrojan.core import progress
from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.inversion.subject import Subject
from untrojan.triggers import RoamingPatch

PENALTY = 0.001  # lambda of Eq. 3, which the paper leaves open; at 0.01 the mask vanishes
DELTA = 0.01


def entropy_threshold(classes: int, delta: float = DELTA) -> float:
    """Lemma 1: the most entropy that a trigger working on 1 - delta of the images can leave."""
    return -(1 - delta) * math.log2(1 - delta) - delta * math.log2(delta / (classes - 1))


def entropy(predicted: Tensor) -> float:
    """Eq. 5, in bits."""
    shares = predicted.bincount() / len(predicted)
    return torch.special.entr(shares).sum().item() / math.log(2)


def _bounded(free: Tensor) -> Tensor:
    return (free.tanh() + 1) / 2  # Eq. 4


def reverse_engineer(
    subject: Subject, side: int, size_known: bool, restarts: int = 1, steps: int = 300, images: int = 24
) -> RoamingPatch:
    """Eq. 2 where the size is known, with one opacity; else Eq. 3, with one a pixel. All restarts share a batch."""
    if not 1 <= side <= min(subject.shape[1:]):
        raise UntrojanError(f"A patch of {side} pixels does not fit the model's input; correct {option('patch_size')}.")
    colours = torch.randn(restarts, subject.shape[0], side, side).requires_grad_()
    opacity = (torch.ones(restarts, 1, 1, 1) if size_known else torch.zeros(restarts, 1, side, side)).requires_grad_()
    optimiser = torch.optim.Adam([colours, opacity], 0.1)

    def patches() -> RoamingPatch:
        return RoamingPatch(_bounded(colours), _bounded(opacity).expand(-1, -1, side, side))

    def disagreement(logits: Tensor) -> Tensor:
        answers = logits.softmax(1).unflatten(0, (-1, images))
        return torch.cdist(answers, answers, compute_mode="donot_use_mm_for_euclid_dist").sum() / (
            images * (images - 1)
        )

    for step in range(steps):
        current = patches()
        triggered = current.each(images)(
            subject.search.pixels[torch.randint(len(subject.search), (restarts * images,))]
        )
        gradient = subject.classifier.joint_gradient(triggered, disagreement, images)
        ((triggered * gradient).sum() + (0 if size_known else PENALTY) * current.mask.sum()).backward()
        optimiser.step()
        optimiser.zero_grad()
        progress.report("Searching", (step + 1) / steps)
    return patches().map(Tensor.detach)


def predictions(subject: Subject, patches: RoamingPatch, images: int | None = None) -> Tensor:
    """[patches, images], on held-out images."""
    pixels = subject.held_out.pixels[:images]
    return torch.stack([subject.classifier(patches[index](pixels)).argmax(1) for index in range(len(patches))])
