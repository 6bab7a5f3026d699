"""Closed-form repair: regress a few layers so that triggered images land where the original puts the clean ones."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.models.classifier import Classifier
from untrojan.models.features import Taps
from untrojan.models.layouts import find_transformer
from untrojan.models.precision import mixed_precision
from untrojan.repairing.trigger_pool import TriggerPool, augmented

type Site = tuple[str, str]  # names of the layer refitted, and the module whose output it must put right
_MOST_SITES = 5
_WIDEST = 4608  # inputs of a layer; the solve is cubic in them
_ROWS_PER_INPUT = 40
_RIDGE = 0.02


def sites(classifier: Classifier) -> list[Site]:
    modules = dict(classifier.network.named_modules())
    if transformer := find_transformer(classifier.model):
        names = {module: name for name, module in modules.items()}
        found = [(names[block.mlp_out], names[block.module]) for block in transformer.blocks[1:-1]]
    else:
        found = [(name, name) for name in classifier.layers[1:]]
    found = [site for site in found if is_regressable(modules[site[0]])]
    return [found[at] for at in torch.linspace(0, len(found) - 1, min(_MOST_SITES, len(found))).round().long().tolist()]


def is_regressable(layer: nn.Linear | nn.Conv2d) -> bool:
    plain = isinstance(layer, nn.Linear) or (
        layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    )
    return plain and layer.weight[0].numel() <= _WIDEST


@torch.no_grad()
def refit(original: Classifier, repaired: Classifier, pixels: Tensor, pool: TriggerPool, count: int) -> None:
    """Edit `repaired` site after site, on `count` fresh pairs each."""
    transformer = find_transformer(repaired.model)
    scales: dict[nn.Module, nn.Parameter | None]
    scales = {block.mlp_out: block.scales[1] for block in transformer.blocks} if transformer else {}
    for site in sites(original):
        layer = repaired.network.get_submodule(site[0])
        assert isinstance(layer, nn.Linear | nn.Conv2d)
        width = layer.weight[0].numel()
        gram, moment = layer.weight.new_zeros(width, width), layer.weight.new_zeros(width, len(layer.weight))
        for rows in torch.randint(len(pixels), (count,)).split(max(1, repaired.nominal_batch // 2)):
            clean, triggered = pool.pairs(augmented(pixels[rows]))
            wanted = _run_to(original, site, clean)[1]
            inputs, outputs = _run_to(repaired, site, torch.cat([clean, triggered]))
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


def _run_to(classifier: Classifier, site: Site, images: Tensor) -> tuple[Tensor, Tensor]:
    """The layer's input and the module's output."""
    layer, module = site
    with mixed_precision(classifier.device, classifier.origin.native):
        found = classifier.features(images, Taps([layer], [module], stop_early=True), exact=True)
    return found.inputs[layer], found.outputs[module]


def _as_rows(layer: nn.Module, activations: Tensor) -> Tensor:
    return (activations.movedim(1, -1) if isinstance(layer, nn.Conv2d) else activations).flatten(0, -2)


def as_features(layer: nn.Linear | nn.Conv2d, inputs: Tensor, most: int | None = None) -> Tensor:
    """What the layer's weight is multiplied with, a row for each position; at `most` so many, drawn at random."""
    if isinstance(layer, nn.Conv2d):
        inputs = inputs[: most and 1 + 8 * most // inputs[0, 0].numel()]  # unfolding is slow
        inputs = F.unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride)  # type: ignore[arg-type]
    rows = _as_rows(layer, inputs)
    return rows if most is None else rows[torch.randperm(len(rows))[:most]]
