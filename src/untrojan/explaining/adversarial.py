"""Do adversarial examples use the backdoor's direction, or undo it? (Section 7 of the Backdoor Directions paper.)"""

from collections import Counter

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.explaining.stream import Stream
from untrojan.inversion.odds import log_odds
from untrojan.models.classifier import Classifier
from untrojan.results.explanation import AdversarialRun

RADIUS = 8 / 255
STEP = 2 / 255
STEPS_FROM_CLEAN, STEPS_FROM_TRIGGERED = 5, 15


def pgd(classifier: Classifier, start: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The adversarial images, and [steps + 1, images] predictions along the way."""
    own = classifier.logits(start).argmax(1)

    def loss(logits: Tensor, rows: slice) -> Tensor:
        return -log_odds(logits, own[rows]).sum()  # its gradient has cross-entropy's direction

    images, path = start, []
    for _ in range(steps):
        logits, gradient = classifier.gradient(images, loss)
        path.append(logits.argmax(1))
        images = (start + (images + STEP * gradient.sign() - start).clamp(-RADIUS, RADIUS)).clamp(0, 1)
    return images, torch.stack([*path, classifier.logits(images).argmax(1)]).cpu()


def adversarial_run(
    stream: Stream, directions: list[Tensor], start: Tensor, of_interest: Tensor, steps: int
) -> AdversarialRun:
    start = start.to(stream.classifier.device)
    images, path = pgd(stream.classifier, start, steps)
    changed = path != path[0]
    arrived = changed[-1] & (path[-1] == of_interest)

    def cosines_of(rows: slice) -> Tensor:
        before, after = stream.trace(start[rows]), stream.trace(images[rows])
        moves = (stream.summary(after.at(layer) - before.at(layer)) for layer in range(len(directions)))
        columns = [
            F.cosine_similarity(move, direction[None]) for move, direction in zip(moves, directions, strict=True)
        ]
        return torch.stack(columns, 1).cpu() if columns else torch.zeros(len(before.logits), 0)

    cosines = torch.cat(stream.classifier.in_batches(cosines_of, len(start)))

    def means(rows: Tensor) -> list[float | None]:
        return [*cosines[rows].mean(0).tolist()] if rows.any() else [None] * len(directions)

    first_flips = changed.float().argmax(0)[changed.any(0)]
    return AdversarialRun(
        steps=steps,
        images=len(start),
        flipped=changed[-1].float().mean().item(),
        to_class_of_interest=arrived.float().mean().item(),
        mean_steps_to_flip=first_flips.float().mean().item() if len(first_flips) else None,
        destinations=dict(Counter(path[-1][changed[-1]].tolist()).most_common()),
        cosine_of_interest=means(arrived),
        cosine_of_others=means(~arrived),
        cosines=cosines,
        of_interest=arrived,
    )
