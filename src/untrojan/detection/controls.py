"""What a trigger does to a network's features, beside what clean images do."""

import torch
from torch import Tensor, nn

from untrojan.inversion.subject import Sample
from untrojan.models.classifier import Classifier
from untrojan.models.features import Taps

_RIDGE = 0.1
_LEAST_SPREAD = 0.3  # of the mean channel's, so that idle channels are not magnified


class Control:
    """Each channel's mean over the image, at one depth of a network: 0 is its input and 1 its head's."""

    def __init__(self, classifier: Classifier, depth: float, clean: Sample, tested: Tensor) -> None:
        layers = classifier.readable_layers
        self.classifier, self.layer, self.logits = classifier, layers[round(depth * (len(layers) - 1))], clean.logits
        features = self._features(clean.pixels)
        self.scale = features.std(0) + _LEAST_SPREAD * features.std(0).mean() + 1e-12
        self.centred, self.tested = (features - features.mean(0)) / self.scale, self._features(tested)

    def shift(self, triggered: Tensor, rows: Tensor) -> float:
        """How far those rows of the tested images move together, against how far clean images lie apart."""
        return (self._change(triggered, rows).mean(0).norm() / (self.centred.norm(dim=1).mean() + 1e-12)).item()

    def predicted_change(self, triggered: Tensor, rows: Tensor) -> Tensor:
        """Of the model's logits, by a ridge regression that copies them from these features of clean images."""
        gram = self.centred @ self.centred.T
        ridge = (_RIDGE * gram.diag().mean() + 1e-12) * torch.eye(len(gram))
        weights = self.centred.T @ torch.linalg.solve(gram + ridge, self.logits - self.logits.mean(0))
        return self._change(triggered, rows) @ weights

    def _change(self, triggered: Tensor, rows: Tensor) -> Tensor:
        return (self._features(triggered) - self.tested[rows]) / self.scale

    def _features(self, pixels: Tensor) -> Tensor:
        taps = Taps([self.layer], keep=self._pooled, stop_early=True)
        return self.classifier.features(pixels, taps).inputs[self.layer].reshape(len(pixels), -1)

    def _pooled(self, layer: str, inputs: Tensor) -> Tensor:
        if isinstance(self.classifier.network.get_submodule(layer), nn.Conv2d):
            return inputs.float().mean((2, 3))
        return inputs.float().reshape(len(inputs), -1, inputs.shape[-1]).mean(1)
