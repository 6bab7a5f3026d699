"""Project one direction out of everything that writes to a transformer's residual stream."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.models.classifier import Classifier
from untrojan.models.layouts import Transformer, at, find_transformer


def orthogonalize(classifier: Classifier, direction: Tensor) -> Classifier:
    """A copy whose stream has no component along `direction`. In a Swin, that is the stage of this width."""
    return classifier.edited(lambda draft: _project_out(draft, direction))


@torch.no_grad()
def _project_out(classifier: Classifier, direction: Tensor) -> None:
    transformer = find_transformer(classifier.model)
    if transformer is None:
        raise UntrojanError(
            f"{option('method', 'orthogonalize')} needs a ViT, DeiT or Swin; use {option('method', 'auto')}."
        )
    unit = F.normalize(direction.to(classifier.device).float(), dim=0)
    for block in transformer.blocks:
        if block.width == len(unit):
            for layer, scale in zip((block.attention_out, block.mlp_out), block.scales, strict=True):
                if scale is not None:
                    _fold(scale, layer)
                _clear_outputs(layer, unit)
    _clear_entry(transformer, unit)


def _clear_entry(transformer: Transformer, unit: Tensor) -> None:
    layout, root = transformer.layout, transformer.root
    if transformer.blocks[0].width != len(unit):
        for name, layer in root.named_modules():
            if name.rpartition(".")[2] == layout.merge and layer.out_features == len(unit):
                _clear_outputs(layer, unit)
        return
    for norm in (at(root, path) for path in layout.entry_norms):
        if isinstance(norm, nn.LayerNorm):
            if norm.bias is not None:
                _clear(norm.bias, unit)
            # What the norm would turn into the direction must not reach it.
            reaching = unit * norm.weight
            unit = F.normalize(reaching - reaching.mean(), dim=0)
    _clear_outputs(at(root, layout.patches), unit)
    for tokens in (at(root, path) for path in layout.tokens):
        if tokens is not None:
            _clear(tokens, unit)


def _fold(scale: Tensor, layer: nn.Linear) -> None:
    layer.weight.mul_(scale[:, None])
    if layer.bias is not None:
        layer.bias.mul_(scale)
    scale.fill_(1)


def _clear_outputs(layer: nn.Linear | nn.Conv2d, unit: Tensor) -> None:
    _clear(layer.weight.movedim(0, -1), unit)
    if layer.bias is not None:
        _clear(layer.bias, unit)


def _clear(vectors: Tensor, unit: Tensor) -> None:
    vectors.sub_((vectors @ unit)[..., None] * unit)
