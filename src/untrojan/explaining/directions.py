"""The backdoor's direction at each layer, and what steering along it does."""

from functools import partial

import torch
from torch import Tensor

from untrojan.core import progress
from untrojan.explaining.stream import Stream
from untrojan.results.evaluation import Metrics
from untrojan.results.explanation import Layer, Steering

_LEAST_TRIED = 8


def mean_shifts(stream: Stream, clean: Tensor, triggered: Tensor) -> list[Tensor]:
    """For each layer, the mean of triggered minus clean activations, shaped as one image's."""
    totals: list[Tensor] = [torch.zeros((), device=stream.classifier.device)] * len(stream.layers)

    def add(rows: slice) -> None:
        before, after = stream.trace(clean[rows]), stream.trace(triggered[rows])
        totals[:] = [total + (after.at(at) - before.at(at)).sum(0, keepdim=True) for at, total in enumerate(totals)]

    stream.classifier.in_batches(add, len(clean))
    return [total / len(clean) for total in totals]


def steer(
    stream: Stream, shifts: list[Tensor], clean: Tensor, triggered: Tensor, own: Tensor, wanted: Tensor
) -> list[Layer]:
    """Add each direction to clean images and subtract it from triggered ones, whose classes are `own`.

    What works on all of the first third of the images, or on none, is not tried on the rest.
    """
    first = max(len(clean) // 3, min(len(clean), _LEAST_TRIED))
    hits, tried = torch.zeros(2, len(shifts), 2, 2)  # by layer, scope and side

    def count_hits(part: slice, undecided: Tensor, rows: slice) -> Tensor:
        found = torch.zeros_like(hits)
        for side, (pixels, sign, expected) in enumerate(((clean, 1, wanted), (triggered, -1, own))):
            trace = stream.trace(pixels[part][rows])
            for layer, scope in undecided[..., side].nonzero().tolist():
                vector = shifts[layer] if scope else stream.summary_only(shifts[layer])
                predicted = stream.resume(trace, layer, sign * vector).argmax(1).cpu()
                found[layer, scope, side] = (predicted == expected[part][rows]).sum()
        progress.report("Explaining", 0.1 + 0.4 * (part.start + rows.stop) / len(clean))
        return found

    for part in (slice(0, first), slice(first, None)):
        undecided = (tried == 0) | ((hits > 0) & (hits < tried))
        hits += sum(stream.classifier.in_batches(partial(count_hits, part, undecided), len(clean[part])))
        tried += undecided * len(clean[part])
    rates = (hits / tried).tolist()
    return [
        Layer(layer=layer, name=stream.names[layer], cls=_steering(*summary), all=_steering(*every))
        for layer, (summary, every) in enumerate(rates)
    ]


def _steering(success: float, recovered: float) -> Steering:
    return Steering(attack_success=success, recovered_accuracy=recovered)


def best_layer(layers: list[Layer], unsteered: Metrics) -> int:
    """Eq. 1 of the paper: where steering the class token gains most over the layer before."""
    start = (unsteered.attack_baseline or 0) + (unsteered.recovered_accuracy or 0)
    totals = torch.tensor([start, *(layer.cls.attack_success + layer.cls.recovered_accuracy for layer in layers)])
    return int(totals.diff().argmax())


def principal_plane(stream: Stream, layer: int, clean: Tensor, triggered: Tensor) -> Tensor:
    """[2, images, 2]: clean and triggered summaries on their first two principal components."""
    pixels = torch.cat([clean, triggered])
    parts = stream.classifier.in_batches(
        lambda rows: stream.summary(stream.trace(pixels[rows]).at(layer)).clone(), len(pixels)
    )
    points = torch.cat(parts).cpu()
    points = points - points.mean(0)
    return (points @ torch.linalg.svd(points, full_matrices=False).Vh[:2].T).unflatten(0, (2, -1))
