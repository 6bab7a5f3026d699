"""Running a network on a third of a large image: its corners, the middles of its edges, and its centre."""

import copy
import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.models.classifier import Classifier
from untrojan.models.hooks import hooked, restored
from untrojan.models.layouts import at, find_transformer

LEAST_SIDE = 192
_EDGE, _MIDDLE = 3 / 14, 2 / 14  # of each side
_CELL = 16  # pixels that are kept or left out together, in a network that has no patches of its own


def _bands(cells: int) -> list[int]:
    edge, middle = round(cells * _EDGE), round(cells * _MIDDLE)
    start = (cells - middle) // 2
    return [*range(edge), *range(start, start + middle), *range(cells - edge, cells)]


def _lines(side: int, cell: int) -> Tensor:
    cells = side // cell
    return torch.tensor(
        [line for one in _bands(cells) for line in range(one * side // cells, (one + 1) * side // cells)]
    )


def _token_stream(classifier: Classifier) -> tuple[dict[str, nn.Module], int] | None:
    """Where a ViT's tokens can be thinned out, as a keyword of `hooked`, and the side of its patches."""
    model = classifier.optimised
    if found := find_transformer(model):
        patches = at(found.root, found.layout.patches)
        return ({"inputs": found.blocks[0].module}, patches.stride[0]) if found.layout.tokens else None
    # A converted graph has no blocks. Its stream starts with whatever feeds the first LayerNorm.
    norms = [module for module in model.modules() if isinstance(module, nn.LayerNorm)]
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    if not (norms and first and first.stride == first.kernel_size):
        return None
    made: list[tuple[nn.Module, object]] = []
    normed: list[Tensor] = []
    watched = {module: partial(lambda module, x: made.append((module, x)), module) for module in model.modules()}
    with torch.no_grad(), hooked(watched, dict.fromkeys(norms, normed.append)):
        model(classifier.sample(1))
    patches = math.prod(side // first.stride[0] for side in classifier.geometry.shape[1:])
    source = next((module for module, output in made if normed and output is normed[0]), None)
    has_class_token = source and normed[0].ndim == 3 and normed[0].shape[1] > patches
    return ({"outputs": source}, first.stride[0]) if source and has_class_token else None


class Glimpse(nn.Module):
    """A ViT runs on the tokens of those parts, and any other network on the parts pushed together."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.whole, self.size = classifier.optimised, classifier.geometry.shape[1:]
        self.stream, cell = _token_stream(classifier) or ({}, _CELL)
        self.rows, self.columns = (_lines(side, cell).to(classifier.device) for side in self.size)
        down, across = (side // cell for side in self.size)
        # Counted from the end, since class tokens come first.
        self.patches = down * across
        self.tokens = torch.tensor(
            [row * across + column - self.patches for row in _bands(down) for column in _bands(across)],
            device=classifier.device,
        )

    def forward(self, pixels: Tensor) -> Tensor:
        if not self.stream:
            with restored(self.whole):
                return self.whole(pixels.index_select(2, self.rows).index_select(3, self.columns))
        with hooked(**{side: {module: self._few_tokens} for side, module in self.stream.items()}):
            return self.whole(pixels)

    def _few_tokens(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens[:, : -self.patches], tokens[:, self.tokens]], 1)

    def packed(self, pixels: Tensor) -> Tensor:
        """Each picture shrunk into the parts that are seen. A trigger put on these keeps its own scale and place."""
        shrunk = F.interpolate(pixels, (len(self.rows), len(self.columns)), mode="bilinear", antialias=True)
        for axis, (lines, side) in enumerate(zip((self.rows, self.columns), self.size, strict=True), 2):
            shrunk = shrunk.index_select(axis, torch.searchsorted(lines, torch.arange(side, device=lines.device)))
        return shrunk

    def in_place_of(self, classifier: Classifier) -> Classifier:
        """The classifier with this as its optimised model. The two count their passes together."""
        glimpsing = copy.copy(classifier)
        vars(glimpsing)["optimised"] = self
        glimpsing.batch *= math.prod(self.size) // (len(self.rows) * len(self.columns))
        return glimpsing
