"""Reading the activations of named layers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from untrojan.models.hooks import hooked
from untrojan.models.outputs import Logits


class _AllRead(BaseException):
    """Ends a forward pass early. It is no Exception, which Keras would catch and reword."""


def _copied(_layer: str, activations: Tensor) -> Tensor:
    return activations.to(torch.float32, copy=True)  # an in-place activation may follow


@dataclass(frozen=True)
class Features:
    """What some images did to a model: the logits, and the tapped layers' inputs and outputs by name."""

    logits: Tensor
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]

    @classmethod
    def joined(cls, batches: Sequence[Features]) -> Features:
        if len(batches) == 1:
            return batches[0]
        return cls(
            torch.cat([one.logits for one in batches]),
            {name: torch.cat([one.inputs[name] for one in batches]) for name in batches[0].inputs},
            {name: torch.cat([one.outputs[name] for one in batches]) for name in batches[0].outputs},
        )


@dataclass(frozen=True)
class Taps:
    """Which layers to read, by their names in the network."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    keep: Callable[[str, Tensor], Tensor] = _copied  # what to store of a layer's activations
    stop_early: bool = False  # after the last tapped layer, which leaves the logits empty

    def read(self, model: Logits, pixels: Tensor) -> Features:
        inputs: dict[str, Tensor] = {}
        outputs: dict[str, Tensor] = {}

        def store(into: dict[str, Tensor], name: str, activations: Tensor) -> None:
            into[name] = self.keep(name, activations)
            if self.stop_early and (len(inputs), len(outputs)) == (len(self.inputs), len(self.outputs)):
                raise _AllRead

        after, before = (
            {model.network.get_submodule(name): partial(store, into, name) for name in names}
            for names, into in ((self.outputs, outputs), (self.inputs, inputs))
        )
        with hooked(after, before), suppress(_AllRead):
            return Features(model(pixels), inputs, outputs)
        return Features(pixels.new_empty(len(pixels), 0), inputs, outputs)
