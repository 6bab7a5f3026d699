"""Getting logits out of whatever a network returns."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from untrojan.core.tasks import Task
from untrojan.models.black_box import BlackBox

_SQUASHING = ("softmax", "log_softmax", "sigmoid")


class Calls(TorchFunctionMode):
    """Remembers the first argument and the result of each call to a torch function with one of these names."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self.names = names
        self.seen: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in self.names and args:
            self.seen.append((args[0], result))
        return result


def named_outputs(output: Any) -> dict[str, Any]:
    """A network's outputs by name, or else by position."""
    if isinstance(output, Mapping):
        return {str(name): part for name, part in output.items()}
    parts = output if isinstance(output, tuple | list) else [output]
    return dict(zip(getattr(output, "_fields", map(str, range(len(parts)))), parts, strict=True))


def score_tables(output: Any, count: int) -> dict[str, Tensor]:
    """Those outputs that have one row of numbers for each image."""
    return {
        name: part
        for name, part in named_outputs(output).items()
        if isinstance(part, Tensor)
        and part.is_floating_point()
        and part.shape[:1] == (count,)
        and sum(side > 1 for side in part.shape[1:]) <= 1
    }


class Logits(nn.Module):
    """A network with its preprocessing, returning logits for two or more classes or labels, or an embedding."""

    def __init__(
        self, preprocess: nn.Module, network: nn.Module, output: str | None, task: Task = "classification"
    ) -> None:
        super().__init__()
        self.preprocess, self.network, self.output, self.task = preprocess, network, output, task
        self.kind = "embedding" if task == "embedding" else "logits"
        self.intercept = False
        self.autocast: torch.dtype | None = None
        self.memory_format = torch.contiguous_format

    def forward(self, pixels: Tensor, rows: int | None = None) -> Tensor:
        """`rows` is the number of answers, where a hook feeds in other activations than these pixels'."""
        if self.intercept:
            scores = self._before_squashing(pixels, rows)
            assert scores is not None
        else:
            scores = self._raw(pixels, rows)
            if self.kind == "probabilities":
                each_alone = scores.shape[1] == 1 or self.task == "multi-label"
                scores = scores.logit(1e-7) if each_alone else scores.clamp_min(1e-37).log()
        return torch.cat([-scores, scores], 1) / 2 if scores.shape[1] == 1 else scores

    @torch.no_grad()
    def recognise(self, pixels: Tensor) -> None:
        """Find out what the outputs are. Probabilities saturate and lose their gradient, so look behind them."""
        if isinstance(self.network, BlackBox):
            self.kind = "labels" if self.network.gives_labels else "scores"
        if self.kind != "logits":
            return
        raw, inner = self._raw(pixels), self._before_squashing(pixels)
        if inner is not None and inner.shape == raw.shape:
            views = {"probabilities": (inner.softmax(1), inner.sigmoid()), "log-probabilities": (inner.log_softmax(1),)}
            for kind, squashed in views.items():
                if any(torch.allclose(raw, view, atol=1e-4) for view in squashed):
                    self.kind, self.intercept = kind, True
                    return
        bounded = raw.min() >= 0 and raw.max() <= 1
        opaque = not any(True for _ in self.network.parameters()) or isinstance(self.network, torch.jit.ScriptModule)
        sum_to_one = (raw.sum(1) - 1).abs().max() < 0.05
        if bounded and (opaque if raw.shape[1] == 1 else sum_to_one or self.task == "multi-label"):
            self.kind = "probabilities"

    def _raw(self, pixels: Tensor, rows: int | None = None) -> Tensor:
        with torch.autocast(pixels.device.type, self.autocast) if self.autocast else nullcontext():
            output = self.network(self.preprocess(pixels).contiguous(memory_format=self.memory_format))
        return named_outputs(output)[self.output or "0"].reshape(rows or len(pixels), -1).float()

    def _before_squashing(self, pixels: Tensor, rows: int | None = None) -> Tensor | None:
        with Calls(_SQUASHING) as calls:
            raw = self._raw(pixels, rows)
        inputs = [scores.reshape(len(raw), -1) for scores, _ in calls.seen if scores.numel() == raw.numel()]
        return inputs[-1].float() if inputs else None
