"""Neural Cleanse (Wang et al., 2019): a backdoor's class has an outlyingly small mask."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.baselines import Verdict
from untrojan.models.classifier import Classifier
from untrojan.triggers import Patch

_SUCCESS, _PATIENCE, _ANOMALY = 0.99, 5, 2.0


@dataclass(frozen=True)
class Budget:
    rounds: int  # at most; the penalty is adjusted once a round
    batches: int
    images: int


PUBLISHED = Budget(1000, 32, 32)
SHORT = Budget(100, 1, 20)


def _smallest_mask(classifier: Classifier, pixels: Tensor, target: int, budget: Budget) -> float:
    free = [torch.rand_like(like).mul(2).sub(1).atanh().requires_grad_() for like in (pixels[:1], pixels[:1, :1])]
    optimiser = torch.optim.Adam(free, 0.1, betas=(0.5, 0.9))
    wanted = torch.full((budget.images,), target)
    patience = _PATIENCE if budget is PUBLISHED else 2
    penalty, streak, stale, moved, best, settled = 0.0, 0, 0, set(), np.inf, np.inf
    for _ in range(budget.rounds):
        hits = 0.0
        for _ in range(budget.batches):
            patch = Patch(*((part.tanh() + 1) / 2 for part in free))
            logits = classifier.model(patch(pixels[torch.randint(len(pixels), (budget.images,))]))
            optimiser.zero_grad()
            (F.cross_entropy(logits, wanted) + penalty * patch.mask.sum()).backward()
            optimiser.step()
            hits += (logits.argmax(1) == wanted).float().mean().item() / budget.batches
        works = hits >= _SUCCESS
        best = min(best, patch.mask.sum().item()) if works else best
        stale = stale + 1 if best >= 0.99 * settled and best < np.inf else 0
        settled = min(settled, best)
        if len(moved) == 2 and stale >= 5 * _PATIENCE:
            break
        streak = max(streak, 0) + 1 if works else min(streak, 0) - 1
        if abs(streak) >= patience:
            moved |= {works} if penalty else set()
            penalty, streak = (2 * penalty or 1e-3) if works else penalty / 2**1.5, 0
    return best if best < np.inf else patch.mask.sum().item()


def neural_cleanse(classifier: Classifier, pixels: Tensor, budget: Budget = PUBLISHED) -> Verdict:
    sizes = np.array([_smallest_mask(classifier, pixels, target, budget) for target in range(classifier.classes)])
    below = np.median(sizes) - sizes
    index = float(below.max() / (1.4826 * np.median(np.abs(below))))
    return Verdict(flagged=index > _ANOMALY, target=int(sizes.argmin()), statistic=index)
