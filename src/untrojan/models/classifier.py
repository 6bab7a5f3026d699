"""The only place that knows about devices, precision, batching and pass counts."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from untrojan import limits
from untrojan.errors import UntrojanError
from untrojan.models.origin import Origin
from untrojan.models.outputs import Logits
from untrojan.models.preprocessing import Preprocess, Preprocessing
from untrojan.models.speedup import faster_twin
from untrojan.randomness import seeded

T = TypeVar("T")
Loss = Callable[[Tensor, slice], Tensor]  # (logits, which rows of the input they are) -> a sum over those images


@dataclass
class PassCount:
    forward: int = 0
    gradient: int = 0


def _weighted(weights: Tensor, logits: Tensor, rows: slice) -> Tensor:
    return (weights[rows] * logits).sum()


class Classifier:
    """Takes pixels [N, C, H, W] in [0, 1] and returns logits [N, classes]. It owns `network`."""

    def __init__(
        self,
        name: str,
        network: nn.Module,
        preprocessing: Preprocessing,
        origin: Origin,
        device: torch.device,
        labels: Sequence[str] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.name, self.preprocessing, self.origin, self.device = name, preprocessing, origin, device
        self.labels, self.notes = labels, list(notes)
        self.geometry = preprocessing.geometry
        self.model = Logits(Preprocess(preprocessing), network).eval().requires_grad_(False).to(device)
        self.passes = PassCount()
        _, height, width = preprocessing.network_shape
        self.batch = max(1, self._pixels_at_once() // (height * width))
        self.model.recognise(self.sample(2))
        with torch.no_grad():
            self.classes: int = self.model(self.sample(2)).shape[1]
        limits.check(self.classes, limits.CLASSES, "The number of classes")

    @property
    def network(self) -> nn.Module:
        return self.model.network

    def __call__(self, pixels: Tensor) -> Tensor:
        return self.logits(pixels, exact=True)

    def predict(self, pixels: Tensor) -> Tensor:
        """Exact answers, on the CPU."""
        return self(pixels).argmax(1).cpu()

    def label(self, index: int | None) -> str | None:
        return self.labels[index] if self.labels and index is not None else None

    def logits(self, pixels: Tensor, exact: bool = False) -> Tensor:
        """Unless `exact`, the faster twin answers, whose logits may be a few percent off."""
        model = self.model if exact else self.twin
        self.passes.forward += len(pixels)
        with torch.no_grad():
            return torch.cat(self.in_batches(lambda rows: model(pixels[rows].to(self.device)), len(pixels)))

    def gradient(self, pixels: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
        """The logits, and the gradient of `loss` with respect to the pixels."""

        def run(rows: slice) -> tuple[Tensor, Tensor]:
            batch = pixels[rows].detach().to(self.device).requires_grad_()
            logits = self.twin(batch)
            return logits.detach(), torch.autograd.grad(loss(logits, rows), batch)[0]

        self.passes.gradient += len(pixels)
        with torch.enable_grad():
            logits, slopes = zip(*self.in_batches(run, len(pixels)), strict=True)
        return torch.cat(logits), torch.cat(slopes).nan_to_num(0, 0, 0)

    def joint_gradient(self, pixels: Tensor, loss: Callable[[Tensor], Tensor], group: int) -> Tensor:
        """The gradient of a loss that couples each `group` images in a row."""
        slopes = []
        for part in pixels.split(max(1, self.batch // group) * group):
            if len(part) <= self.batch:
                slopes.append(self.gradient(part, lambda logits, _: loss(logits))[1])
                continue
            # A group that does not fit at once takes a forward pass first, to learn how each logit counts.
            logits = self.logits(part).requires_grad_()
            (weights,) = torch.autograd.grad(loss(logits), logits)
            slopes.append(self.gradient(part, partial(_weighted, weights))[1])
        return torch.cat(slopes)

    def in_batches(self, work: Callable[[slice], T], count: int) -> list[T]:
        """Run `work` over `count` rows in even batches, halving the batch when memory runs out."""
        results, start = [], 0
        while start < count:
            batches = -(-(count - start) // self.batch)
            stop = start - (-(count - start) // batches)
            try:
                results.append(work(slice(start, stop)))
                start = stop
            except (RuntimeError, MemoryError) as error:
                if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
                    raise
                if stop - start == 1:
                    raise UntrojanError("One image does not fit in memory; use another --device.") from error
                self.batch = (stop - start) // 2
        return results

    @cached_property
    def twin(self) -> nn.Module:
        with torch.enable_grad():
            return faster_twin(self.model, self.sample(2)) if self.origin.native else self.model

    @cached_property
    def differentiable(self) -> bool:
        try:
            with torch.enable_grad():
                pixels = self.sample(1).requires_grad_()
                torch.autograd.grad(self.twin(pixels).sum(), pixels)
        except (RuntimeError, NotImplementedError):
            return False
        return True

    def copy(self, device: torch.device | None = None) -> "Classifier":
        """A classifier whose weights may be changed, until it is first asked for inexact logits or a gradient."""
        network, device = copy.deepcopy(self.network), device or self.device
        return Classifier(self.name, network, self.preprocessing, self.origin, device, self.labels, self.notes)

    def sample(self, count: int) -> Tensor:
        """Smooth made-up images, always the same, for trying the network out."""
        with seeded(0):
            coarse = torch.rand(count, self.geometry.channels, 6, 6, device="cpu")
        return nn.functional.interpolate(coarse, self.geometry.shape[1:], mode="bilinear").to(self.device)

    def _pixels_at_once(self) -> int:
        if self.device.type == "cuda":  # a ViT-B/16 needs about 2 kB a pixel for a gradient
            return torch.cuda.mem_get_info(self.device)[0] // 4096
        return min(2**19, 128 * math.prod(self.preprocessing.network_shape[1:]))  # more falls out of the CPU's cache
