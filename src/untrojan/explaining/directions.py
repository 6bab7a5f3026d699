"""The backdoor's direction at each layer, and what steering along it does."""

import torch
from torch import Tensor

from untrojan.core import progress
from untrojan.explaining.stream import Stream
from untrojan.results.evaluation import Metrics
from untrojan.results.explanation import Layer, Steering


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
    """Add each direction to clean images and subtract it from triggered ones, whose classes are `own`."""

    def count_hits(rows: slice) -> Tensor:
        hits = torch.zeros(len(shifts), 2, 2)
        for column, (pixels, sign, expected) in enumerate(((clean, 1, wanted), (triggered, -1, own))):
            trace = stream.trace(pixels[rows])
            for layer, shift in enumerate(shifts):
                for scope, vector in enumerate((stream.summary_only(shift), shift)):
                    predicted = stream.resume(trace, layer, sign * vector).argmax(1).cpu()
                    hits[layer, scope, column] = (predicted == expected[rows]).sum()
        progress.report("Explaining", 0.1 + 0.4 * rows.stop / len(clean))
        return hits

    rates = (torch.stack(stream.classifier.in_batches(count_hits, len(clean))).sum(0) / len(clean)).tolist()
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
