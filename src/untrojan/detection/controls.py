"""What a trigger does to a network's features, beside what clean images do."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from untrojan.inversion.subject import Sample
from untrojan.models.classifier import Classifier
from untrojan.models.features import Taps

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


class Control:
    """Probes on each channel's mean over the image, at named depths of a network: 0 is its input and 1 its head's."""

    def __init__(self, classifier: Classifier, depths: Mapping[str, float], clean: Sample, tested: Tensor) -> None:
        layers = classifier.readable_layers
        self.classifier = classifier
        self.layers = {name: layers[round(depth * (len(layers) - 1))] for name, depth in depths.items()}
        self.probes = {name: Probe(found, clean.logits) for name, found in self._features(clean.pixels).items()}
        self.tested = self._features(tested)

    def changes(self, triggered: Tensor, rows: Tensor) -> dict[str, Tensor]:
        """Of the features of those rows of the tested images, at each depth."""
        return {name: found - self.tested[name][rows] for name, found in self._features(triggered).items()}

    def _features(self, pixels: Tensor) -> dict[str, Tensor]:
        taps = Taps(list(dict.fromkeys(self.layers.values())), keep=self._pooled, stop_early=True)
        found = self.classifier.features(pixels, taps).inputs
        return {name: found[layer].reshape(len(pixels), -1) for name, layer in self.layers.items()}

    def _pooled(self, layer: str, inputs: Tensor) -> Tensor:
        if isinstance(self.classifier.network.get_submodule(layer), nn.Conv2d):
            return inputs.mean((2, 3), dtype=torch.float32)
        return inputs.reshape(len(inputs), -1, inputs.shape[-1]).mean(1, dtype=torch.float32)
