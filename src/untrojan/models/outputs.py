"""Getting logits out of whatever a network returns."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from untrojan.core.errors import UntrojanError
from untrojan.models.precision import mixed_precision

_SQUASHING = ("softmax", "log_softmax", "sigmoid")


class _LastSquash(TorchFunctionMode):
    """Remembers what went into the last softmax or sigmoid."""

    scores: Tensor | None = None

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _SQUASHING and args:
            self.scores = args[0]
        return func(*args, **(kwargs or {}))


def class_scores(output: Any, count: int) -> Tensor:
    """The [count, classes] tensor in a network's output: of several, the narrowest, and of those the first."""
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    parts = output if isinstance(output, tuple | list) else [output]
    tables = [
        part.reshape(count, -1)
        for part in parts
        if isinstance(part, Tensor) and part.shape[:1] == (count,) and sum(side > 1 for side in part.shape[1:]) <= 1
    ]
    if not tables:
        raise UntrojanError("The model's output holds no row of class scores for each image; give an image classifier.")
    return min(tables, key=lambda table: (table.shape[1] == 1, table.shape[1]))


class Logits(nn.Module):
    """A network with its preprocessing, returning logits for two or more classes."""

    def __init__(self, preprocess: nn.Module, network: nn.Module) -> None:
        super().__init__()
        self.preprocess, self.network = preprocess, network
        self.kind = "logits"
        self.intercept = False
        self.autocast = False
        self.memory_format = torch.contiguous_format

    def forward(self, pixels: Tensor) -> Tensor:
        if self.intercept:
            scores = self._before_squashing(pixels)
            assert scores is not None
        else:
            scores = self._raw(pixels)
            if self.kind == "probabilities":
                scores = scores.logit(1e-7) if scores.shape[1] == 1 else scores.clamp_min(1e-37).log()
        return torch.cat([-scores, scores], 1) / 2 if scores.shape[1] == 1 else scores

    @torch.no_grad()
    def recognise(self, pixels: Tensor) -> None:
        """Find out what the outputs are. Probabilities saturate and lose their gradient, so look behind them."""
        raw, inner = self._raw(pixels), self._before_squashing(pixels)
        if inner is not None and inner.shape == raw.shape:
            views = {"probabilities": (inner.softmax(1), inner.sigmoid()), "log-probabilities": (inner.log_softmax(1),)}
            for kind, squashed in views.items():
                if any(torch.allclose(raw, view, atol=1e-4) for view in squashed):
                    self.kind, self.intercept = kind, True
                    return
        bounded = raw.min() >= 0 and raw.max() <= 1
        opaque = not any(True for _ in self.network.parameters()) or isinstance(self.network, torch.jit.ScriptModule)
        if bounded and (opaque if raw.shape[1] == 1 else (raw.sum(1) - 1).abs().max() < 0.05):
            self.kind = "probabilities"

    def _raw(self, pixels: Tensor) -> Tensor:
        with mixed_precision(pixels.device) if self.autocast else nullcontext():
            output = self.network(self.preprocess(pixels).contiguous(memory_format=self.memory_format))
        return class_scores(output, len(pixels)).float()

    def _before_squashing(self, pixels: Tensor) -> Tensor | None:
        with _LastSquash() as watcher:
            self._raw(pixels)
        scores = watcher.scores
        return scores.reshape(len(pixels), -1).float() if scores is not None and len(scores) == len(pixels) else None
