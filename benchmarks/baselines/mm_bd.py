"""MM-BD (Wang, Xiang, Miller and Kesidis, 2024): a backdoor's class has an outlying maximum margin."""

import numpy as np
import torch
from scipy.stats import gamma

from benchmarks.baselines import Verdict
from untrojan.inversion.odds import margins
from untrojan.models.classifier import Classifier

STEPS = 300
_STARTS, _SETTLED, _SIGNIFICANCE = 30, 1e-5, 0.05


def largest_margin(classifier: Classifier, target: int, steps: int = STEPS) -> float:
    images = torch.rand(_STARTS, *classifier.geometry.shape, requires_grad=True)
    optimiser = torch.optim.SGD([images], 0.01, momentum=0.2, maximize=True)
    wanted, last = torch.full((_STARTS,), target), np.inf
    for _ in range(steps):
        reached = margins(classifier.model(images.clamp(0, 1)), wanted, wanted)
        optimiser.zero_grad()
        reached.sum().backward()
        optimiser.step()
        if abs(reached.sum().item() - last) < _SETTLED * abs(last):
            break
        last = reached.sum().item()
    return reached.max().item()


def mm_bd(classifier: Classifier) -> Verdict:
    found = np.array([largest_margin(classifier, target) for target in range(classifier.classes)])
    top = int(found.argmax())
    null = gamma(*gamma.fit(np.delete(found, top)))
    p_value = float(1 - null.cdf(found[top]) ** len(found))
    return Verdict(flagged=p_value <= _SIGNIFICANCE, target=top, statistic=p_value)
