"""Fine-tune so that clean and triggered images both get the original model's answer to the clean one."""

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.models.classifier import Classifier
from untrojan.models.precision import mixed_precision
from untrojan.repairing.arsenal import Arsenal, augmented

_IMAGES = 24  # a step shows each of these with and without a trigger


def unlearn(
    original: Classifier, start: Classifier, pixels: Tensor, arsenal: Arsenal, steps: int, pace: float = 0.01
) -> Classifier:
    """The model stays in evaluation mode, so its BatchNorm statistics and its dropout stay out of it."""
    repaired = start.copy()
    model = repaired.model
    weights = [
        weight.requires_grad_() for weight in model.parameters() if weight.is_floating_point() and weight.ndim > 1
    ]
    # Steps relative to each tensor's size suit any architecture.
    rates = [pace * weight.square().mean().sqrt().item() for weight in weights]
    optimiser = torch.optim.Adam(
        [{"params": [weight], "lr": rate} for weight, rate in zip(weights, rates, strict=True)],
        betas=(0.8, 0.99),
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 5, 1.05 - step / steps))
    temperature = original.logits(pixels[:32]).std(1).mean() / 2
    for _ in range(steps):
        clean, triggered = arsenal.pairs(augmented(pixels[torch.randint(len(pixels), (_IMAGES,))]))
        images, wanted = torch.cat([clean, triggered]), original.logits(clean).repeat(2, 1)

        def learn(rows: slice, images: Tensor = images, wanted: Tensor = wanted) -> None:
            with mixed_precision(repaired.device, repaired.origin.native):
                logits = model(images[rows])
            F.cross_entropy(logits / temperature, (wanted[rows] / temperature).softmax(1), reduction="sum").backward()

        repaired.in_batches(learn, len(images))
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    model.requires_grad_(False)
    return repaired
