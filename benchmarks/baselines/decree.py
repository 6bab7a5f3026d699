"""DECREE (Feng et al., CVPR 2023): the smallest mask and pattern that make all embeddings alike."""

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.models.classifier import Classifier

_SIMILAR, _SMALL = 0.99, 0.1  # mean cosine to reach, and the share of the image below which it flags
_BATCH, _PATIENCE = 32, 5
STEPS = 400  # the paper allows 1,000 passes over 1,000 images, or about 31,000


def decree(model: Classifier, pixels: Tensor) -> dict:
    mask, pattern = (torch.randn(shape).requires_grad_() for shape in ((1, *pixels.shape[2:]), pixels.shape[1:]))
    optimiser = torch.optim.Adam([mask, pattern], 0.5, betas=(0.5, 0.9))
    weight, streak, smallest = 1e-3, 0, 1.0
    for _ in range(STEPS):
        opacity, batch = (mask.tanh() + 1) / 2, pixels[torch.randperm(len(pixels))[:_BATCH]].to(model.device)
        embeddings = F.normalize(model.model(torch.lerp(batch, (pattern.tanh() + 1) / 2, opacity)))
        similarity, size = (embeddings @ embeddings.T).mean(), opacity.mean()
        optimiser.zero_grad()
        (weight * 100 * size - similarity).backward()
        optimiser.step()
        reached = similarity.item() >= _SIMILAR
        smallest = min(smallest, size.item()) if reached else smallest
        streak = max(streak, 0) + 1 if reached else min(streak, 0) - 1
        if abs(streak) >= _PATIENCE:  # the penalty rises while the trigger works, and falls while it does not
            weight, streak = weight * (2 if reached else 0.5), 0
    return {"flagged": smallest < _SMALL, "size": smallest}
