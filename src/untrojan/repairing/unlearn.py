"""Fine-tune so that clean and triggered images both get the original model's answer to the clean one.

Each layer's step is whitened by its clean inputs. So it moves far along features that only triggers excite, and
hardly along those that clean images need.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.models.classifier import Classifier
from untrojan.models.features import Taps
from untrojan.models.precision import mixed_precision
from untrojan.repairing.refit import as_features, is_regressable
from untrojan.repairing.trigger_pool import TriggerPool, augmented

_IMAGES = 16  # a step shows each of these with and without a trigger
_GUARDS = 4
_RIDGE = 0.04
_MOMENTUM = 0.7
type Whiteners = dict[str, Tensor]  # by the name of a weight: the inverse covariance of its clean inputs


@torch.no_grad()
def whiteners(classifier: Classifier, pixels: Tensor, count: int) -> Whiteners:
    modules = dict(classifier.network.named_modules())
    layers = {name: modules[name] for name in classifier.layers if is_regressable(modules[name])}
    grams = {name: layer.weight.new_zeros(2 * [layer.weight[0].numel()]) for name, layer in layers.items()}

    def some_rows(name: str, inputs: Tensor) -> Tensor:
        return as_features(layers[name], inputs, max(len(inputs), 8 * len(grams[name]) * len(inputs) // count))

    batches = (augmented(pixels[rows % len(pixels)]) for rows in torch.arange(count).split(classifier.nominal_batch))
    for found in classifier.stream(batches, Taps(list(layers), keep=some_rows), exact=True):
        for name, rows in found.inputs.items():
            grams[name].addmm_(rows.T, rows)
    for gram in grams.values():
        gram.div_(gram.diagonal().mean() + 1e-20).diagonal().add_(_RIDGE)
    return {f"{name}.weight": torch.cholesky_inverse(torch.linalg.cholesky(gram)) for name, gram in grams.items()}


def unlearn(
    original: Classifier,
    repaired: Classifier,
    pixels: Tensor,
    pool: TriggerPool,
    guarded: Tensor,
    white: Whiteners,
    steps: int,
    step_size: float,
) -> None:
    """Edit `repaired`. `guarded` are images of the target class, which is the class most easily harmed.

    The model stays in evaluation mode, so its BatchNorm statistics and its dropout stay out of it.
    """
    model = repaired.model
    weights = {name: one for name, one in model.network.named_parameters() if one.is_floating_point() and one.ndim > 1}
    for weight in weights.values():
        weight.requires_grad_()
    temperature = original.logits(pixels[:32]).std(1).mean() / 2
    for step in range(steps):
        clean, triggered = pool.pairs(augmented(pixels[torch.randint(len(pixels), (_IMAGES,))]))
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
        for name, weight in weights.items():  # the layers' moves add up, so they share the step
            _step(weight, white.get(name), step_size * (1.05 - step / steps) / len(weights))


@torch.no_grad()
def _step(weight: Tensor, whitener: Tensor | None, step_size: float) -> None:
    """A step that changes the layer's clean outputs by about the share `step_size`."""
    if weight.grad is not None:
        gradient = weight.grad.flatten(1)
        move = gradient if whitener is None else gradient @ whitener
        length = (move * gradient).sum().clamp_min(1e-30).sqrt()
        weight.sub_((move * (step_size * weight.norm() / length)).view(weight.shape))
        weight.grad.mul_(_MOMENTUM)
