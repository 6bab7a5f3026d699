"""Fine-tune so that clean and triggered images both get the original model's answer to the clean one.

Each layer's step is whitened by its clean inputs. So it moves far along features that only triggers excite, and
hardly along those that clean images need.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.models.classifier import Classifier
from untrojan.models.hooks import hooked, layers_in_order
from untrojan.models.precision import mixed_precision
from untrojan.repairing.arsenal import Arsenal, augmented
from untrojan.repairing.refit import as_features, is_regressable

_IMAGES = 16  # a step shows each of these with and without a trigger
_GUARDS = 4
_RIDGE = 0.04
_MOMENTUM = 0.7
Whiteners = dict[str, Tensor]  # by the name of a weight: the inverse covariance of its clean inputs


@torch.no_grad()
def whiteners(classifier: Classifier, pixels: Tensor, count: int) -> Whiteners:
    model = classifier.model
    layers = [layer for layer in layers_in_order(model, classifier.sample(1)) if is_regressable(layer)]
    grams = {layer: layer.weight.new_zeros(2 * [layer.weight[0].numel()]) for layer in layers}

    def add(layer: nn.Linear | nn.Conv2d, inputs: Tensor) -> None:
        rows = as_features(layer, inputs, max(len(inputs), 8 * len(grams[layer]) * len(inputs) // count))
        grams[layer].addmm_(rows.T, rows)

    with hooked(inputs={layer: partial(add, layer) for layer in layers}):
        classifier.in_batches(lambda rows: model(augmented(pixels[torch.arange(count)[rows] % len(pixels)])), count)
    for gram in grams.values():
        gram.div_(gram.diagonal().mean() + 1e-20).diagonal().add_(_RIDGE)
    return {
        f"{name}.weight": torch.cholesky_inverse(torch.linalg.cholesky(grams[layer]))
        for name, layer in model.named_modules()
        if layer in grams
    }


def unlearn(
    original: Classifier,
    start: Classifier,
    pixels: Tensor,
    arsenal: Arsenal,
    guarded: Tensor,
    white: Whiteners,
    steps: int,
    pace: float,
) -> Classifier:
    """`guarded` are images of the target class, which is the class most easily harmed.

    The model stays in evaluation mode, so its BatchNorm statistics and its dropout stay out of it.
    """
    repaired = start.copy()
    model = repaired.model
    weights = {name: one for name, one in model.named_parameters() if one.is_floating_point() and one.ndim > 1}
    for weight in weights.values():
        weight.requires_grad_()
    temperature = original.logits(pixels[:32]).std(1).mean() / 2
    for step in range(steps):
        clean, triggered = arsenal.pairs(augmented(pixels[torch.randint(len(pixels), (_IMAGES,))]))
        images, wanted = torch.cat([clean, triggered]), original.logits(clean).repeat(2, 1)
        if len(guarded):  # mixed with others, to pin down the class's border
            own = augmented(guarded[torch.randint(len(guarded), (_GUARDS,))])
            guards = torch.lerp(own, clean[:_GUARDS], 0.6 * torch.rand(_GUARDS, 1, 1, 1))
            images, wanted = torch.cat([images, guards]), torch.cat([wanted, original.logits(guards)])

        def learn(rows: slice, images: Tensor = images, wanted: Tensor = wanted) -> None:
            with mixed_precision(repaired.device, repaired.origin.native):
                logits = model(images[rows])
            F.cross_entropy(logits / temperature, (wanted[rows] / temperature).softmax(1), reduction="sum").backward()

        repaired.in_batches(learn, len(images))
        for name, weight in weights.items():  # the layers' moves add up, so they share the pace
            _step(weight, white.get(name), pace * (1.05 - step / steps) / len(weights))
    model.requires_grad_(False).zero_grad()
    return repaired


@torch.no_grad()
def _step(weight: Tensor, whitener: Tensor | None, pace: float) -> None:
    """A step that changes the layer's clean outputs by about the share `pace`."""
    if weight.grad is not None:
        slope = weight.grad.flatten(1)
        move = slope if whitener is None else slope @ whitener
        length = (move * slope).sum().clamp_min(1e-30).sqrt()
        weight.sub_((move * (pace * weight.norm() / length)).view(weight.shape))
        weight.grad.mul_(_MOMENTUM)
