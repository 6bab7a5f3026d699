"""What a trigger does to a network's features, beside what clean images do."""

import torch
from torch import Tensor

_RIDGE = 0.1
_LEAST_SPREAD = 0.3  # of the mean channel's, so that idle channels are not magnified


class Probe:
    """A ridge regression that copies the model's logits from one layer's features of clean images."""

    def __init__(self, features: Tensor, logits: Tensor) -> None:
        self.scale = features.std(0) + _LEAST_SPREAD * features.std(0).mean() + 1e-12
        centred = (features - features.mean(0)) / self.scale
        self.spread, gram = centred.norm(dim=1).mean() + 1e-12, centred @ centred.T
        ridge = (_RIDGE * gram.diag().mean() + 1e-12) * torch.eye(len(gram))
        self.weights = centred.T @ torch.linalg.solve(gram + ridge, logits - logits.mean(0))

    def shift(self, change: Tensor) -> float:
        """How far these images' features move together, against how far clean images lie apart."""
        return ((change / self.scale).mean(0).norm() / self.spread).item()

    def predicted(self, change: Tensor) -> Tensor:
        """The change of the logits that would go with this change of the features in a clean image."""
        return change / self.scale @ self.weights
