"""Does a trigger reach its class through the features that clean images use, or through features of its own?

A regression on clean images predicts the class's logit from a hidden layer. It also predicts most of what a natural
trigger gains, and little of what a planted one gains.
"""

import torch
from torch import Tensor

from untrojan.models.classifier import Classifier
from untrojan.models.features import Taps
from untrojan.triggers import Trigger

_DEPTHS = (0.3, 0.55, 0.8)
_FITTED, _TRIED = 256, 32  # images
_MOST_FEATURES = 16_384
_RIDGE = 0.3


class UnexplainedGain:
    def __init__(self, classifier: Classifier, pixels: Tensor) -> None:
        self.classifier, self.pixels = classifier, pixels[:_FITTED]
        self.columns = _chosen_features(classifier)
        if not self.columns:
            return
        self.logits, features = self._read(self.pixels)
        self.features = [one - one.mean(0) for one in features]
        self.means = [one.mean(0) for one in features]
        grams = [(one @ one.T).cpu().double() for one in self.features]  # Apple's GPUs have no float64
        ridge = torch.eye(len(self.pixels), device="cpu") * _RIDGE
        inverses = (torch.linalg.inv(gram + ridge * (gram.diag().mean() + 1e-12)) for gram in grams)
        self.inverses = [one.float().to(classifier.device) for one in inverses]

    def __call__(self, trigger: Trigger, target: int) -> float:
        """The share of the logit that a layer explains on clean images, less the share of the trigger's gain.

        Where no layer can be read or explains much, as in a deep network with few images a class, it is near 0.
        """
        rows = (self.logits.argmax(1) != target).nonzero()[:_TRIED, 0] if self.columns else torch.empty(0)
        if not len(rows):
            return 0.0
        logits, features = self._read(trigger(self.pixels[rows]))
        gain = (logits - self.logits[rows])[:, target].mean()
        if not gain > 0:
            return 0.0
        wanted = self.logits[:, target] - self.logits[:, target].mean()
        gaps = []
        for clean, mean, inverse, moved in zip(self.features, self.means, self.inverses, features, strict=True):
            weights = inverse @ wanted
            explained = 1 - (weights / inverse.diag()).var() / wanted.var()  # leaving one image out at a time
            predicted = weights @ (clean @ ((moved - clean[rows]).mean(0) - mean))
            gaps.append(explained - (predicted / gain).clamp(min=0))
        return torch.stack(gaps).nan_to_num(0).max().clamp(min=0).item()

    def _read(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Centred logits, and the inputs of the chosen layers."""

        def sampled(layer: str, inputs: Tensor) -> Tensor:
            width, columns = self.columns[layer]
            return inputs.reshape(-1, width)[:, columns].float()

        found = self.classifier.features(pixels, Taps(list(self.columns), keep=sampled))
        return found.logits - found.logits.mean(1, keepdim=True), list(found.inputs.values())


def _chosen_features(classifier: Classifier) -> dict[str, tuple[int, Tensor]]:
    """For a few layers, the size of one image's input and a sample of its entries."""
    sample, layers = classifier.sample(3), classifier.layers[1:]
    chosen = dict.fromkeys(layers[round(depth * (len(layers) - 1))] for depth in _DEPTHS if layers)
    inputs = classifier.features(sample, Taps(list(chosen))).inputs
    widths = {layer: one.numel() // len(sample) for layer, one in inputs.items() if len(one) % len(sample) == 0}
    return {layer: (width, torch.randperm(width)[:_MOST_FEATURES]) for layer, width in widths.items()}
