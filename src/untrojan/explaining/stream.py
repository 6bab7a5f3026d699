"""A network as a row of layers whose activations can be read, changed and resumed from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from untrojan.models.classifier import Classifier
from untrojan.models.features import Taps
from untrojan.models.layouts import Transformer, find_transformer

_MOST_PLAIN_LAYERS = 12


@dataclass(frozen=True)
class Trace:
    pixels: Tensor
    logits: Tensor
    outputs: list[Tensor]  # of each layer, in its own precision

    def at(self, layer: int) -> Tensor:
        return self.outputs[layer].float()


class Stream:
    """A transformer's blocks, or a spread of any other network's convolutions and dense layers."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier, self.model = classifier, classifier.optimised
        self.transformer: Transformer | None = find_transformer(self.model)
        network = self.model.network
        if self.transformer:
            names = {module: name for name, module in network.named_modules()}
            self.names = [names[block.module] for block in self.transformer.blocks]
        else:
            hidden = classifier.layers[:-1]
            self.names = hidden[:: -(-len(hidden) // _MOST_PLAIN_LAYERS) or 1]
        self.layers = [network.get_submodule(name) for name in self.names]
        self.has_class_token = bool(self.transformer and self.transformer.has_class_token)

    def tokens(self, activations: Tensor) -> Tensor:
        """[images, tokens, width]; a convolution's tokens are its positions."""
        if activations.ndim == 4 and not self.transformer:
            activations = activations.permute(0, 2, 3, 1)
        return activations.reshape(len(activations), -1, activations.shape[-1])

    def summary(self, activations: Tensor) -> Tensor:
        """[images, width]: the class token, or the mean token where there is none."""
        tokens = self.tokens(activations)
        return tokens[:, 0] if self.has_class_token else tokens.mean(1)

    def summary_only(self, shift: Tensor) -> Tensor:
        """The part of a shift [1, ...] that moves the summary and nothing else."""
        if self.has_class_token:
            return torch.cat([shift[:, :1], torch.zeros_like(shift[:, 1:])], 1)
        vector = self.summary(shift)
        return vector[..., None, None] if shift.ndim == 4 and not self.transformer else vector

    def trace(self, pixels: Tensor) -> Trace:
        pixels = pixels.to(self.classifier.device)
        found = self.classifier.features(pixels, Taps(outputs=self.names, keep=lambda _, output: self._kept(output)))
        return Trace(pixels, found.logits, [found.outputs[name] for name in self.names])

    @torch.no_grad()
    def resume(self, trace: Trace, layer: int, shift: Tensor) -> Tensor:
        """The logits with `shift` added after `layer`. That layer and those before it answer from the trace."""
        shifted = (trace.at(layer) + shift).to(trace.outputs[layer].dtype)
        answers = zip(self.layers, [*map(self._kept, trace.outputs[:layer]), shifted], strict=False)
        paired = bool(self.transformer and self.transformer.layout.returns_attention)
        with _replaced({module: partial(_answer, (one, None) if paired else one) for module, one in answers}):
            return self.model(trace.pixels)

    def _kept(self, output: Tensor) -> Tensor:
        return output if self.transformer else output.clone()  # an in-place activation may follow


def _answer(answer: object, *_args: object, **_kwargs: object) -> object:
    return answer


@contextmanager
def _replaced(forwards: dict[nn.Module, Any]) -> Iterator[None]:
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward
