"""An image's profile: its fine detail, its levels, and each channel's mean and maximum at several depths."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.models.classifier import Classifier
from untrojan.models.features import Taps

_DEPTHS = (0.15, 0.3, 0.45, 0.6, 0.8, 1.0)
_MOST_CHANNELS = 512  # of a layer, evenly spread
_DETAIL_SIDE, _SAMPLED_SIDE = 128, 64  # at most
_FAINT = 0.008  # an edge counts fully from about this contrast
_LEVELS, _LEVELS_SIDE = 48, 32
_LARGEST = 6e4  # that float16 holds


@dataclass(frozen=True)
class Profiles:
    values: Tensor  # [N, width], in half precision
    classes: Tensor  # the model's answers
    margins: Tensor  # by which those lead

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Tensor | slice) -> Profiles:
        return Profiles(*(part[rows] for part in vars(self).values()))

    def to(self, device: torch.device | str) -> Profiles:
        return Profiles(*(part.to(device) for part in vars(self).values()))

    @classmethod
    def joined(cls, parts: list[Profiles]) -> Profiles:
        return cls(*map(torch.cat, zip(*(vars(one).values() for one in parts), strict=True)))


@dataclass(frozen=True)
class Profiler:
    layers: tuple[str, ...]
    widths: list[int]  # of a profile's parts

    @classmethod
    def of(cls, classifier: Classifier) -> Profiler:
        layers = classifier.readable_layers
        if not layers:
            raise UntrojanError(
                f"No layer of {classifier.name} can be read, which tracing needs; give the model as it was before it "
                "was quantised or scripted, or exported for one batch size."
            )
        chosen = cls(tuple(dict.fromkeys(layers[round(depth * (len(layers) - 1))] for depth in _DEPTHS)), [])
        return cls(chosen.layers, [part.shape[1] for part in chosen.read(classifier, classifier.sample(1), True)[1]])

    def profiles(self, classifier: Classifier, pixels: Tensor) -> Profiles:
        logits, parts = self.read(classifier, pixels)
        if not logits.isfinite().all():
            raise UntrojanError(f"The model's outputs are not finite numbers; check its weights and {option('std')}.")
        return Profiles(torch.cat(parts, 1).half(), logits.argmax(1), lead(logits))

    def read(self, classifier: Classifier, pixels: Tensor, exact: bool = False) -> tuple[Tensor, list[Tensor]]:
        """The logits, and each layer's part of the profiles, from one forward pass."""
        network = (classifier.model if exact else classifier.optimised).network

        def pooled(layer: str, inputs: Tensor) -> Tensor:
            tokens = _as_tokens(network.get_submodule(layer), inputs)
            tokens = tokens[..., :: -(-tokens.shape[-1] // (_MOST_CHANNELS * (1 + (tokens.shape[1] == 1))))]
            parts = [tokens.mean(1, dtype=torch.float32), tokens.amax(1).float()]
            return torch.cat(parts[: 1 + (tokens.shape[1] > 1)], 1)

        found = classifier.features(pixels, Taps(self.layers, keep=pooled), exact)
        # A Swin's layers see windows, several to an image.
        parts = (
            found.inputs[layer].reshape(len(pixels), -1, found.inputs[layer].shape[-1]).mean(1) for layer in self.layers
        )
        pixels, parts = pixels.to(classifier.device), (part.nan_to_num(0).clamp(-_LARGEST, _LARGEST) for part in parts)
        return found.logits, [_detail(pixels), _levels(pixels), *parts]


def lead(logits: Tensor) -> Tensor:
    """Of each answer, over the next class."""
    return -logits.topk(2).values.diff()[:, 0]


def _detail(pixels: Tensor) -> Tensor:
    """A faint blended picture hardly shows in a network's channels, and is plain in the edges that images share."""
    grey = F.avg_pool2d(pixels.mean(1, keepdim=True), [-(-side // _DETAIL_SIDE) for side in pixels.shape[2:]])
    down, across = (-(-side // _SAMPLED_SIDE) for side in grey.shape[2:])
    around = F.avg_pool2d(grey, 3, (down, across), 1, count_include_pad=False)
    return ((grey[..., ::down, ::across] - around) / _FAINT).tanh().flatten(1)


def _levels(pixels: Tensor) -> Tensor:
    """Which values each colour takes. A photograph has nearly all, and a filter or a quantisation leaves gaps."""
    down, across = (-(-side // _LEVELS_SIDE) for side in pixels.shape[2:])
    bins = (pixels[..., ::down, ::across].flatten(2) * _LEVELS).long().clamp_(0, _LEVELS - 1)
    return pixels.new_zeros(*bins.shape[:2], _LEVELS).scatter_(2, bins, 1).flatten(1)


def _as_tokens(layer: nn.Module, inputs: Tensor) -> Tensor:
    """[N, positions, channels]."""
    last = inputs.movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs
    return last.reshape(len(last), -1, last.shape[-1])
