"""Fine-tune so that clean and triggered images both get the original model's logits for the clean one."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.inversion.odds import all_log_odds
from untrojan.models.classifier import Classifier
from untrojan.models.hooks import hooked
from untrojan.models.precision import training_precision
from untrojan.models.whitening import Whiteners, whitened_steps
from untrojan.repairing.examples import Examples
from untrojan.triggers import Backdoor
from untrojan.triggers.backdoor import UNAFFECTED

_TRIGGERED = 16  # examples in a step
_SQUARED = 0.3, 1.5  # weight of the logits' squared error, for triggered and for clean examples
_TILT = 0.3
_KEPT = 3  # times that weight again, for clean embeddings and labels: every digit of those is used
_USUAL_NORM = 1.5  # times the clean features'


def unlearn(draft: Classifier, examples: Examples, white: Whiteners, steps: int, clean: int, step_size: float) -> None:
    """Edit `draft`, which stays in evaluation mode so that its BatchNorm statistics and its dropout stay out of it."""
    take_step = whitened_steps(draft.network, white)
    triggered = torch.arange(_TRIGGERED + clean) < _TRIGGERED
    squared = torch.where(triggered, *_SQUARED)
    temperature, variance = examples.logits.std(1).mean() / 2, examples.logits.var(1).mean()
    head = [draft.network.get_submodule(name) for name in draft.readable_layers[-1:]]
    precision = training_precision(draft.network, draft.device, draft.origin.native)

    def run(activations: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the norm of each example's last features."""
        features: list[Tensor] = []
        with hooked(inputs=dict.fromkeys(head, features.append)), precision:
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
        take_step(step_size * (1.05 - step / steps))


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
