"""Fine-tune so that clean and triggered images both get the original model's logits for the clean one."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.inversion.odds import all_log_odds
from untrojan.models.classifier import Classifier
from untrojan.models.hooks import hooked
from untrojan.models.precision import mixed_precision
from untrojan.repairing.examples import Examples
from untrojan.repairing.whitening import Whiteners
from untrojan.triggers import Backdoor
from untrojan.triggers.backdoor import UNAFFECTED

_TRIGGERED = 16  # examples in a step
_SQUARED = 0.3, 1.5  # weight of the logits' squared error, for triggered and for clean examples
_TILT = 0.3
_KEPT = 3  # times that weight again, for clean embeddings and labels: every digit of those is used
_MOMENTUM = 0.7
_USUAL_NORM = 1.5  # times the clean features'


def unlearn(draft: Classifier, examples: Examples, white: Whiteners, steps: int, clean: int, step_size: float) -> None:
    """Edit `draft`, which stays in evaluation mode so that its BatchNorm statistics and its dropout stay out of it."""
    weights = {name: one.requires_grad_() for name, one in draft.network.named_parameters() if name in white}
    triggered = torch.arange(_TRIGGERED + clean) < _TRIGGERED
    squared = torch.where(triggered, *_SQUARED)
    temperature, variance = examples.logits.std(1).mean() / 2, examples.logits.var(1).mean()
    head = [draft.network.get_submodule(name) for name in draft.readable_layers[-1:]]
    # On a CPU, depthwise convolutions are slower in bfloat16.
    depthwise = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in draft.network.modules())
    halved = draft.origin.native and not (depthwise and draft.device.type == "cpu")

    def run(activations: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the norm of each example's last features."""
        features: list[Tensor] = []
        with hooked(inputs=dict.fromkeys(head, features.append)), mixed_precision(draft.device, halved):
            logits = examples.cut.logits(draft, activations)
        return logits, (features or [logits])[0].detach().float().reshape(len(logits), -1).norm(dim=1)

    def errors(logits: Tensor, wanted: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """In the answers, and in the outputs themselves."""
        if draft.task != "classification":
            error = (logits - wanted).square().sum(1) / examples.logits.var(0).sum()
            return error, (squared[rows] - _SQUARED[0]) * _KEPT * error
        answers = (logits / temperature).log_softmax(1)
        divergence = F.kl_div(answers, (wanted / temperature).softmax(1), reduction="none").sum(1)
        error = divergence + _TILT * _tilt(examples.backdoors, logits, wanted, triggered[rows], temperature)
        return error, squared[rows] * (logits - wanted).var(1) / variance

    def learn(activations: Tensor, wanted: Tensor, rows: slice) -> Tensor:
        logits, norms = run(activations[rows])
        error, drift = errors(logits, wanted[rows], rows)
        # Fine noise can blow a network's activations up, and one such example would drown the rest.
        share = (norms / usual).clamp(min=1) ** -2
        (share * (error + drift)).sum().backward()
        return share * error.detach()

    with torch.no_grad():
        usual = _USUAL_NORM * run(examples.clean[: min(draft.nominal_batch, 16)].float())[1].mean()
    for step in range(steps):
        activations, wanted, which = examples.draw(_TRIGGERED, clean)
        losses = draft.in_batches(partial(learn, activations, wanted), len(wanted))
        examples.note(which, torch.cat(losses)[:_TRIGGERED])
        for name, weight in weights.items():  # the layers' moves are nearly independent, so their squares add up
            _step(weight, white[name], step_size * (1.05 - step / steps) / len(weights) ** 0.5)


def _tilt(backdoors: list[Backdoor], logits: Tensor, wanted: Tensor, triggered: Tensor, unit: Tensor) -> Tensor:
    """For a rise of the target with a trigger, and for its fall without one.

    The divergence hardly notices either while the answer stays right, and a stronger trigger would then change it.
    """
    own, rises = wanted.argmax(1), (all_log_odds(logits) - all_log_odds(wanted)) / unit
    total = torch.zeros_like(own, dtype=rises.dtype)
    for backdoor in backdoors:
        sent = backdoor.destinations(own)
        rise = rises.gather(1, sent.where(sent != UNAFFECTED, backdoor.target or 0)[:, None])[:, 0]
        wrong = (rise * (sent != UNAFFECTED)).where(triggered, -rise).relu()
        total = total + F.smooth_l1_loss(wrong, torch.zeros_like(wrong), reduction="none")
    return total


@torch.no_grad()
def _step(weight: Tensor, whitener: tuple[int, Tensor] | None, step_size: float) -> None:
    """A step that changes the layer's clean outputs by about the share `step_size`."""
    if weight.grad is not None:
        move = gradient = weight.grad.nan_to_num_(0, 0, 0)
        if whitener:
            move = (gradient.movedim(whitener[0], -1) @ whitener[1]).movedim(-1, whitener[0])
        length = (move * gradient).sum().clamp_min(1e-30).sqrt()
        weight.sub_(move * (step_size * weight.norm() / length))
        gradient.mul_(_MOMENTUM)
