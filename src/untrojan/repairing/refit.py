"""Closed-form repair: regress a few layers so that triggered images land where the original puts the clean ones."""

from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.models.classifier import Classifier
from untrojan.models.hooks import hooked, layers_in_order
from untrojan.models.layouts import find_transformer
from untrojan.models.precision import mixed_precision
from untrojan.repairing.arsenal import Arsenal, augmented

Site = tuple[nn.Linear | nn.Conv2d, nn.Module]  # the layer refitted, and the module whose output it must put right
_MOST_SITES = 5
_WIDEST = 4608  # inputs of a layer; the solve is cubic in them
_ROWS_PER_INPUT = 40
_RIDGE = 0.02


class _Reached(Exception):
    """Ends a forward pass once the site has run."""


def sites(classifier: Classifier) -> list[Site]:
    found: list[Site]
    if transformer := find_transformer(classifier.model):
        found = [(block.mlp_out, block.module) for block in transformer.blocks[1:-1]]
    else:
        layers = layers_in_order(classifier.model, classifier.sample(1))[1:]
        found = [(layer, layer) for layer in layers if is_regressable(layer)]
    found = [site for site in found if site[0].weight[0].numel() <= _WIDEST]
    return [found[at] for at in torch.linspace(0, len(found) - 1, min(_MOST_SITES, len(found))).round().long().tolist()]


def is_regressable(layer: nn.Linear | nn.Conv2d) -> bool:
    plain = isinstance(layer, nn.Linear) or (
        layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    )
    return plain and layer.weight[0].numel() <= _WIDEST


@torch.no_grad()
def refit(original: Classifier, start: Classifier, pixels: Tensor, arsenal: Arsenal, count: int) -> Classifier:
    """Site after site, on `count` fresh pairs each."""
    repaired = start.copy()
    transformer = find_transformer(repaired.model)
    scales: dict[nn.Module, nn.Parameter | None]
    scales = {block.mlp_out: block.scales[1] for block in transformer.blocks} if transformer else {}
    for theirs, ours in zip(sites(original), sites(repaired), strict=True):
        layer = ours[0]
        width = layer.weight[0].numel()
        gram, moment = layer.weight.new_zeros(width, width), layer.weight.new_zeros(width, len(layer.weight))
        for rows in torch.randint(len(pixels), (count,)).split(max(1, repaired.batch // 2)):
            clean, triggered = arsenal.pairs(augmented(pixels[rows]))
            wanted = _run_to(original, theirs, clean)[1]
            inputs, outputs = _run_to(repaired, ours, torch.cat([clean, triggered]))
            errors = _as_rows(layer, torch.cat([wanted, wanted]) - outputs)
            kept = torch.randperm(len(errors))[: _ROWS_PER_INPUT * width * len(rows) // count + 2 * len(rows)]
            features = as_features(layer, inputs)[kept]
            gram.addmm_(features.T, features)
            moment.addmm_(features.T, errors[kept])
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
        update = torch.linalg.solve(gram, moment)
        if (scale := scales.get(layer)) is not None:
            update = update * scale / (scale.square() + 0.01 * scale.square().mean())
        layer.weight.add_(update.T.reshape(layer.weight.shape))
    return repaired


def _run_to(classifier: Classifier, site: Site, images: Tensor) -> tuple[Tensor, Tensor]:
    """The layer's input and the module's output."""
    seen: list[Tensor] = []

    def stop(output: Tensor) -> None:
        seen.append(output)
        raise _Reached

    precision = mixed_precision(classifier.device, classifier.origin.native)
    with hooked({site[1]: stop}, {site[0]: seen.append}), suppress(_Reached), precision:
        classifier.model(images)
    return seen[0].float(), seen[1].float()


def _as_rows(layer: nn.Module, activations: Tensor) -> Tensor:
    return (activations.movedim(1, -1) if isinstance(layer, nn.Conv2d) else activations).flatten(0, -2)


def as_features(layer: nn.Linear | nn.Conv2d, inputs: Tensor, most: int | None = None) -> Tensor:
    """What the layer's weight is multiplied with, a row for each position; at `most` so many, drawn at random."""
    if isinstance(layer, nn.Conv2d):
        inputs = inputs[: most and 1 + 8 * most // inputs[0, 0].numel()]  # unfolding is dear
        inputs = F.unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride)  # type: ignore[arg-type]
    rows = _as_rows(layer, inputs)
    return rows if most is None else rows[torch.randperm(len(rows))[:most]]
