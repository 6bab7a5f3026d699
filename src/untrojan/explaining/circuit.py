"""Which attention heads and MLPs write the backdoor's direction."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.explaining.stream import Stream
from untrojan.models.hooks import hooked
from untrojan.models.layouts import Block
from untrojan.results.explanation import Component

type Site = tuple[int, bool]  # (layer, whether the attention and not the MLP)
type Edit = Callable[[Site, Tensor], Tensor]
_CONFIRMED = 6


@contextmanager
def _opened(blocks: dict[int, Block], edit: Edit) -> Iterator[None]:
    """Pass the heads' outputs, side by side, and each MLP's output through `edit`.

    Some libraries project the heads inside one fused call. So the projection is made an identity, and applied here.
    """
    kept = {layer: (block.attention_out.weight, block.attention_out.bias) for layer, block in blocks.items()}

    def project(layer: int, heads: Tensor) -> Tensor:
        return F.linear(edit((layer, True), heads), *kept[layer])

    try:
        for block in blocks.values():
            out = block.attention_out
            out.weight = nn.Parameter(torch.eye(out.in_features).to(out.weight), requires_grad=False)
            out.bias = nn.Parameter(torch.zeros(out.in_features).to(out.weight), requires_grad=False)
        attention = {block.attention_hook: partial(project, layer) for layer, block in blocks.items()}
        with hooked({**attention, **{block.mlp_out: partial(edit, (layer, False)) for layer, block in blocks.items()}}):
            yield
    finally:
        for layer, block in blocks.items():
            block.attention_out.weight, block.attention_out.bias = kept[layer]


def _record(stream: Stream, blocks: dict[int, Block], pixels: Tensor) -> dict[Site, Tensor]:
    seen: dict[Site, Tensor] = {}
    with _opened(blocks, seen.setdefault):
        stream.trace(pixels)
    return seen


def find_circuit(
    stream: Stream, layer: int, direction: Tensor, clean: Tensor, triggered: Tensor, wanted: Tensor
) -> list[Component]:
    """Components up to `layer`, by their share of its direction; the first few are confirmed by patching."""
    assert stream.transformer
    upto = stream.transformer.blocks[: layer + 1]
    blocks = {
        at: block for at, block in enumerate(upto) if block.width == block.attention_out.in_features == len(direction)
    }
    if not blocks:
        return []
    ranked = sorted(_shares(stream, blocks, direction, clean, triggered), key=lambda one: -one.share)
    leading = ranked[:_CONFIRMED]
    trials = [[one] for one in leading] + [leading[: count + 1] for count in range(len(leading))]

    def count_hits(rows: slice) -> Tensor:
        originals = _record(stream, blocks, clean[rows])
        hits = []
        for components in trials:
            with _opened(blocks, partial(_restore, blocks, components, originals)):
                hits.append((stream.trace(triggered[rows]).logits.argmax(1).cpu() == wanted[rows]).sum())
        return torch.stack(hits)

    rates = torch.stack(stream.classifier.in_batches(count_hits, len(clean))).sum(0).view(2, -1) / len(clean)
    confirmed = [
        one.model_copy(update={"success_alone": alone, "success_so_far": so_far})
        for one, (alone, so_far) in zip(leading, rates.T.tolist(), strict=True)
    ]
    return confirmed + ranked[_CONFIRMED:]


def _shares(
    stream: Stream, blocks: dict[int, Block], direction: Tensor, clean: Tensor, triggered: Tensor
) -> list[Component]:
    def summed_change(rows: slice) -> dict[Site, Tensor]:
        before, after = (_record(stream, blocks, pixels[rows]) for pixels in (clean, triggered))
        shape = (len(clean[rows]), -1, len(direction))  # Swin's attention works on windows, image after image
        return {site: stream.summary((after[site].float() - before[site]).reshape(shape)).sum(0) for site in before}

    batches = stream.classifier.in_batches(summed_change, len(clean))
    components = []
    for layer, attention in batches[0]:
        block = blocks[layer]
        change = torch.stack([batch[layer, attention] for batch in batches]).sum(0) / len(clean)
        scale = block.scales[0 if attention else 1]
        reader = direction / direction.square().sum().clamp_min(1e-20) * (1 if scale is None else scale)
        if attention:
            shares = (reader @ block.attention_out.weight.float() * change).view(block.heads, -1).sum(1).tolist()
            components += [Component(layer=layer, head=head, share=share) for head, share in enumerate(shares)]
        else:
            components.append(Component(layer=layer, head=None, share=(reader @ change).item()))
    return components


def _restore(
    blocks: dict[int, Block], components: Sequence[Component], originals: dict[Site, Tensor], site: Site, output: Tensor
) -> Tensor:
    for one in components:
        if (one.layer, one.head is not None) == site:
            size = output.shape[-1] // blocks[one.layer].heads
            columns = slice(None) if one.head is None else slice(one.head * size, (one.head + 1) * size)
            output[..., columns] = originals[site][..., columns]
    return output
