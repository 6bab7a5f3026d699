"""The only place that knows about devices, precision, batching and pass counts."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from untrojan.core import limits
from untrojan.core.allocator import keep_freed_memory
from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.core.seeding import seeded
from untrojan.core.tasks import Task
from untrojan.models.acceleration import optimise
from untrojan.models.black_box import BlackBox
from untrojan.models.features import Features, Taps
from untrojan.models.hooks import layers_in_order
from untrojan.models.origin import Origin, hash_state
from untrojan.models.outputs import Logits
from untrojan.models.preprocessing import Preprocess, Preprocessing

type Loss = Callable[[Tensor, slice], Tensor]  # (logits, which rows of the input they are) -> a sum over those images


DEPTHS = {"early": 0.2, "middle": 0.6, "late": 0.8, "last": 1.0}  # 0 is the input, and 1 that of the head
_CACHED_PIXELS = 2**19  # more fall out of a CPU's cache
_CHECKED = 3  # images
_LOSS_SCALE = 256  # keeps float16's gradients above zero


@dataclass
class PassCount:
    forward: int = 0
    gradient: int = 0


def _pixels_that_fit(gpu: torch.device) -> int:
    return torch.cuda.mem_get_info(gpu)[0] // 4096  # a ViT-B/16 needs about 2 kB a pixel for a gradient


def _weighted(weights: Tensor, logits: Tensor, rows: slice) -> Tensor:
    return (weights[rows] * logits).sum()


class Classifier:
    """A model that takes pixels [N, C, H, W] in [0, 1] and returns logits [N, classes]. `untrojan.load` makes one.

    If its `task` is multi-label, each logit stands alone; if it is embedding, they are the embedding.
    Its weights never change; `edited` gives a changed copy.
    """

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
        keep_freed_memory()
        self.name, self.preprocessing, self.origin, self.device = name, preprocessing, origin, device
        self.labels, self.notes = labels, list(notes)
        self.geometry = preprocessing.geometry
        self.model = Logits(Preprocess(preprocessing), network, origin.output, origin.task)
        self.model.eval().requires_grad_(False).to(device)
        self.head: nn.Module | None = None  # see `viewed`
        self.passes = PassCount()
        self.is_edited = False
        self._checked_on: Tensor | None = None
        self.base: Classifier | None = None  # the trusted model that this one was fine-tuned from
        self.other_sets: list[Classifier] = []  # of weights in the same files, which a user may load instead
        _, height, width = preprocessing.network_shape
        # Whatever shapes a random draw goes by this batch, which unlike the other depends on no device's free memory.
        self.nominal_batch = max(1, min(_CACHED_PIXELS // (height * width), 128))
        self.batch = (
            max(1, _pixels_that_fit(device) // (height * width)) if device.type == "cuda" else self.nominal_batch
        )
        self.model.recognise(self.sample(2))
        with torch.no_grad():
            self.classes: int = self.model(self.sample(2)).shape[1]
        limits.check(self.classes, limits.CLASSES, "The number of classes")
        self._bare_classes = self.classes, self.labels

    @property
    def network(self) -> nn.Module:
        """The module as it was loaded, without its preprocessing."""
        return self.model.network

    @property
    def task(self) -> Task:
        return self.origin.task if self.head is None else "classification"

    @property
    def bare(self) -> Classifier:
        """Without the head that `viewed` put on it."""
        if self.head is None:
            return self
        twin = copy.copy(self)
        twin.head, (twin.classes, twin.labels) = None, self._bare_classes
        return twin

    def viewed(self, head: nn.Module, labels: Sequence[str]) -> Classifier:
        """The same model as a classifier of these labels, whose logits `head` makes of its outputs."""
        twin = copy.copy(self)
        twin._bare_classes = self.classes, self.labels
        twin.head, twin.classes, twin.labels = head.to(self.device), len(labels), labels
        return twin

    @cached_property
    def sha256(self) -> str:
        """The hash of the model's files, or of an edited copy's weights."""
        return hash_state(self.network) if self.is_edited else self.origin.sha256

    @cached_property
    def optimised(self) -> Logits:
        """A faster copy with the same layer names, whose logits may be a few percent off."""
        if isinstance(self.network, BlackBox):
            return self.model
        with torch.enable_grad():
            return optimise(self.model, self._checked_on if self._checked_on is not None else self.sample(2))

    def checked_on(self, pixels: Tensor) -> Classifier:
        """The same classifier, with an optimised model that answers these images alike. Both count the passes."""
        twin = copy.copy(self)
        twin._checked_on = pixels[:_CHECKED].to(self.device)
        vars(twin).pop("optimised", None)
        twin.base = self.base and self.base.checked_on(pixels)
        return twin

    def at_full_precision(self) -> Classifier:
        """The same classifier, with an optimised model whose logits differ from the exact ones only by rounding."""
        twin = copy.copy(self)
        with torch.enable_grad():
            vars(twin)["optimised"] = optimise(self.model, self.sample(2), halved=False)
        return twin

    @cached_property
    def differentiable(self) -> bool:
        try:
            with torch.enable_grad():
                pixels = self.sample(1).requires_grad_()
                torch.autograd.grad(self.optimised(pixels).sum(), pixels)
        except RuntimeError, NotImplementedError:
            return False
        return True

    @cached_property
    def readable_layers(self) -> list[str]:
        """The names of the convolutions and dense layers that run exactly once, in the order they run."""
        names = {layer: name for name, layer in self.network.named_modules()}
        return [names[layer] for layer in layers_in_order(self.model, self.sample(1))]

    @property
    def layers(self) -> list[str]:
        """Those of them that are torch's own, and so can be edited too."""
        return [
            name for name in self.readable_layers if isinstance(self.network.get_submodule(name), nn.Linear | nn.Conv2d)
        ]

    def __call__(self, pixels: Tensor) -> Tensor:
        """Exact logits."""
        return self.logits(pixels, exact=True)

    def predict(self, pixels: Tensor) -> Tensor:
        """Exact answers, on the CPU."""
        return self(pixels).argmax(1).cpu()

    def check_classifies(self, needed_by: str) -> None:
        if self.task != "classification":
            kind = "an embedding" if self.task == "embedding" else "a multi-label"
            raise UntrojanError(f"{self.name} is {kind} model, and {needed_by} is for classifiers of one label alone.")

    def label(self, index: int | None) -> str | None:
        return self.labels[index] if self.labels and index is not None else None

    def logits(self, pixels: Tensor, exact: bool = False) -> Tensor:
        """The optimised model's logits, or with `exact` those of the model as it was given."""
        return self.features(pixels, Taps(), exact).logits

    def features(self, pixels: Tensor, taps: Taps, exact: bool = False) -> Features:
        """The logits, and the activations of the layers that `taps` names."""
        model = self.model if exact else self.optimised
        self.passes.forward += len(pixels)
        with torch.no_grad():
            parts = self.in_batches(lambda rows: taps.read(model, pixels[rows].to(self.device)), len(pixels))
        found = Features.joined(parts)
        return found if taps.stop_early else replace(found, logits=self.headed(found.logits))

    def pooled(self, pixels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, and each channel's mean over the image at each of `DEPTHS`, if layers can be read."""
        layers = self.readable_layers
        chosen = {name: layers[round(depth * (len(layers) - 1))] for name, depth in DEPTHS.items() if layers}

        def means(layer: str, inputs: Tensor) -> Tensor:
            if isinstance(self.optimised.network.get_submodule(layer), nn.Conv2d):
                return inputs.mean((2, 3), dtype=torch.float32)
            return inputs.reshape(len(inputs), -1, inputs.shape[-1]).mean(1, dtype=torch.float32)

        found = self.features(pixels, Taps(list(dict.fromkeys(chosen.values())), keep=means))
        return found.logits, {name: found.inputs[layer].reshape(len(pixels), -1) for name, layer in chosen.items()}

    def stream(self, batches: Iterable[Tensor], taps: Taps | None = None, exact: bool = False) -> Iterator[Features]:
        """`features` of any number of images, one batch in memory at a time."""
        for batch in batches:
            yield from (self.features(part, taps or Taps(), exact) for part in batch.split(self.batch))

    def gradient(self, pixels: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
        """The logits, and the gradient of `loss` with respect to the pixels."""

        def run(rows: slice) -> tuple[Tensor, Tensor]:
            batch = pixels[rows].detach().to(self.device).requires_grad_()
            logits = self.headed(self.optimised(batch))
            return logits.detach(), torch.autograd.grad(loss(logits, rows) * _LOSS_SCALE, batch)[0] / _LOSS_SCALE

        self.passes.gradient += len(pixels)
        with torch.enable_grad():
            logits, gradients = zip(*self.in_batches(run, len(pixels)), strict=True)
        return torch.cat(logits), torch.cat(gradients).nan_to_num(0, 0, 0)

    def joint_gradient(self, pixels: Tensor, loss: Callable[[Tensor], Tensor], group: int) -> Tensor:
        """The gradient of a loss that couples each `group` images in a row."""
        gradients = []
        for part in pixels.split(max(1, self.batch // group) * group):
            if len(part) <= self.batch:
                gradients.append(self.gradient(part, lambda logits, _: loss(logits))[1])
                continue
            # A group that does not fit at once takes a forward pass first, to learn how each logit counts.
            logits = self.logits(part).requires_grad_()
            (weights,) = torch.autograd.grad(loss(logits), logits)
            gradients.append(self.gradient(part, partial(_weighted, weights))[1])
        return torch.cat(gradients)

    def in_batches[T](self, work: Callable[[slice], T], count: int) -> list[T]:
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
                    raise UntrojanError(f"One image does not fit in memory; use another {option('device')}.") from error
                self.batch = (stop - start) // 2
        return results

    def to(self, device: torch.device) -> Classifier:
        """A copy on that device."""
        moved = self._copy(device)
        moved.is_edited, moved.other_sets = self.is_edited, [one.to(device) for one in self.other_sets]
        return moved

    def edited(self, edit: Callable[[Classifier], object]) -> Classifier:
        """A copy whose weights `edit` has changed in place. It has its own hash and its own optimised model."""
        draft = self._copy(self.device)
        edit(draft)
        draft.is_edited = True
        draft.model.requires_grad_(False).zero_grad()
        for stale in ("optimised", "sha256"):
            vars(draft).pop(stale, None)
        return draft

    def sample(self, count: int) -> Tensor:
        """Smooth made-up images, always the same, for trying the network out."""
        with seeded(0):
            coarse = torch.rand(count, self.geometry.channels, 6, 6, device="cpu")
        return nn.functional.interpolate(coarse, self.geometry.shape[1:], mode="bilinear").to(self.device)

    def headed(self, outputs: Tensor) -> Tensor:
        """The logits, from the bare model's outputs."""
        return outputs if self.head is None else self.head(outputs)

    def _copy(self, device: torch.device) -> Classifier:
        network = copy.deepcopy(self.network)
        copied = Classifier(self.name, network, self.preprocessing, self.origin, device, self.bare.labels, self.notes)
        copied.base = self.base if self.base is None or device == self.device else self.base.to(device)
        return copied if self.head is None else copied.viewed(copy.deepcopy(self.head), self.labels or ())
