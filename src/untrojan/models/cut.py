"""Cutting a network in two, so that its later layers can be run from stored activations."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from untrojan.models.classifier import Classifier
from untrojan.models.features import Taps
from untrojan.models.hooks import hooked, restored

_MOST_TRIED = 24
_FURTHEST = 0.15  # from the depth asked for


@dataclass(frozen=True)
class Cut:
    module: str | None  # whose input is all that later layers see; None where that is the image itself
    later_layers: list[str]

    def activations(self, classifier: Classifier, pixels: Tensor) -> Tensor:
        if self.module is None:
            return pixels
        taps = Taps([self.module], keep=lambda _, inputs: inputs.clone(), stop_early=True)
        return classifier.features(pixels, taps).inputs[self.module]

    def logits(self, classifier: Classifier, activations: Tensor) -> Tensor:
        """With a gradient. One blank image stands in for the batch up to the cut."""
        if self.module is None:
            return classifier.model(activations)
        blank = activations.new_zeros(1, *classifier.geometry.shape, dtype=torch.float32)
        with hooked(inputs={classifier.network.get_submodule(self.module): lambda own: activations.to(own, copy=True)}):
            return classifier.model(blank, len(activations))


@torch.no_grad()
def find_cut(classifier: Classifier, depth: float) -> Cut:
    """Near that share of the layers. A place that a shortcut passes by gives other logits, and so is passed over."""
    layers, pixels = classifier.readable_layers, classifier.sample(3)
    wanted = round(depth * len(layers))
    places = _places(classifier, pixels) if wanted else []
    near = [place for place in places if abs(place[1] - wanted) <= _FURTHEST * len(layers)]
    for module, before in sorted(near, key=lambda place: abs(place[1] - wanted))[:_MOST_TRIED]:
        cut, found = Cut(module, layers[before:]), classifier.features(pixels, Taps([module]), exact=True)
        try:
            with restored(classifier.model):
                logits = cut.logits(classifier, found.inputs[module])
            if (logits - found.logits).abs().max() <= 1e-3 * found.logits.std(0).mean():
                return cut
        except Exception:  # a network may count its images in any way
            continue
    return Cut(None, layers[wanted:])


def _places(classifier: Classifier, pixels: Tensor) -> list[tuple[str, int]]:
    """The modules that take a batch once, each with the number of layers that run before it."""
    called: list[str] = []

    def note(name: str, inputs: object) -> None:
        if name in layers or (isinstance(inputs, Tensor) and inputs.shape[:1] == pixels.shape[:1]):
            called.append(name)

    # The optimised model computes the activations, and a module that it has replaced may get other inputs there.
    layers, faster = set(classifier.readable_layers), dict(classifier.optimised.network.named_modules())
    same = {name for name, module in classifier.network.named_modules() if type(faster.get(name)) is type(module)}
    modules = {module: name for name, module in classifier.network.named_modules() if name in same | layers}
    with hooked(inputs={module: partial(note, name) for module, name in modules.items()}):
        classifier.model(pixels)
    usable = same.intersection(name for name, calls in Counter(called).items() if name and calls == 1)
    return [(name, len(layers.intersection(called[:at]))) for at, name in enumerate(called) if name in usable]
