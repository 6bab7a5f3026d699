"""A network as a row of layers whose activations can be read, changed and resumed from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from untrojan.models.classifier import Classifier
from untrojan.models.hooks import layers_in_order
from untrojan.models.layouts import Transformer, find_transformer

_MOST_PLAIN_LAYERS = 12


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


@dataclass(frozen=True)
class Trace:
    pixels: Tensor
    logits: Tensor
    outputs: list[Any]  # of each layer, as it returned them

    def at(self, layer: int) -> Tensor:
        return _first(self.outputs[layer]).float()


class Stream:
    """A transformer's blocks, or a spread of any other network's convolutions and dense layers."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier, self.model = classifier, classifier.twin
        self.transformer: Transformer | None = find_transformer(self.model)
        if self.transformer:
            self.layers = [block.module for block in self.transformer.blocks]
        else:
            hidden = layers_in_order(self.model, classifier.sample(1))[:-1]
            self.layers = list(hidden[:: -(-len(hidden) // _MOST_PLAIN_LAYERS) or 1])
        names = {module: name.partition("network.")[2] for name, module in self.model.named_modules()}
        self.names = [names[layer] for layer in self.layers]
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

    @torch.no_grad()
    def trace(self, pixels: Tensor) -> Trace:
        outputs: list[Any] = []

        def recorded(forward: Any, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            outputs.append(output if self.transformer else output.clone())  # an in-place activation may follow
            return output

        pixels = pixels.to(self.classifier.device)
        with _replaced({layer: partial(recorded, layer.forward) for layer in self.layers}):
            return Trace(pixels, self.model(pixels), outputs)

    @torch.no_grad()
    def resume(self, trace: Trace, layer: int, shift: Tensor) -> Tensor:
        """The logits with `shift` added after `layer`. That layer and those before it answer from the trace."""
        original = trace.outputs[layer]
        shifted = (trace.at(layer) + shift).to(_first(original).dtype)
        earlier = trace.outputs[:layer] if self.transformer else [output.clone() for output in trace.outputs[:layer]]
        answers = [*earlier, (shifted, *original[1:]) if isinstance(original, tuple) else shifted]
        with _replaced(
            {module: partial(_answer, answer) for module, answer in zip(self.layers, answers, strict=False)}
        ):
            return self.model(trace.pixels)


def _answer(answer: Any, *_args: Any, **_kwargs: Any) -> Any:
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
