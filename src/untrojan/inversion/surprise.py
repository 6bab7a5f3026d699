"""Changes of the logits, measured against how clean images vary.

Natural features raise related classes together. A backdoor raises its target alone, which clean images seldom do.
"""

import torch
from torch import Tensor

_RIDGE = 0.1


class Surprise:
    def __init__(self, logits: Tensor) -> None:
        centred = logits - logits.mean(1, keepdim=True)
        _, spreads, self.axes = torch.linalg.svd(centred - centred.mean(0), full_matrices=False)
        variances = spreads.square() / len(logits)
        floor = _RIDGE * variances.mean() + 1e-12
        self.usual = variances / (variances + floor)
        self.unit = (floor * (1 - self.usual @ self.axes.square())).sqrt()

    def unusual(self, change: Tensor) -> Tensor:
        """[..., classes] times the clean logits' inverse covariance, up to a factor."""
        change = change - change.mean(-1, keepdim=True)
        return change - (change @ self.axes.T * self.usual) @ self.axes

    def __call__(self, change: Tensor) -> Tensor:
        """Each class's rise beyond what the others' changes predict, in clean standard deviations."""
        return self.unusual(change) / self.unit
