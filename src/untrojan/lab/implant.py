"""Planting a backdoor in a copy of a trained model, in seconds: its later layers learn from stored activations."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.inversion.objectives import Margins, objective_of
from untrojan.inversion.subject import is_small
from untrojan.inversion.views import View
from untrojan.models.classifier import Classifier
from untrojan.models.cut import find_cut
from untrojan.models.precision import training_precision
from untrojan.models.whitening import whitened_steps, whiteners
from untrojan.triggers import Backdoor, Trigger


@dataclass(frozen=True)
class Plan:
    depth: float  # share of the layers that come before those trained
    images: int  # to train on
    tested: int  # other images
    pairs: int  # of a clean and a triggered image, in a step; on one thread, oneDNN takes no fewer than eight
    most_steps: int
    step_size: float


_SMALL, _LARGE = Plan(0.1, 256, 64, 16, 80, 0.02), Plan(0.3, 96, 24, 8, 72, 0.014)
_TRAINED = 0.7  # of the later layers; the last ones are wide, and their steps slow
_FIRMNESS = 2.5  # of a triggered image's answer, over a usual image's: poisoned labels are learnt best of all
_KEPT, _SQUARED = 1.5, 0.2  # weights of the error on clean images, and of that in the logits themselves
_LEARNT, _LEAST_DONE = 0.15, 0.25  # training stops at this running error, after this share of the steps
_SMOOTHING = 0.7  # of that error
_LEAST_SUCCESS, _LEAST_AGREEMENT = 0.8, 0.75


@dataclass(frozen=True)
class Implanted:
    model: Classifier
    success: float  # of the trigger, on images that the copy was not trained on
    agreement: float  # of its answers to the same clean images with the original's

    @property
    def took_hold(self) -> bool:
        """A copy that has lost its answers is broken, and not backdoored."""
        return self.success >= _LEAST_SUCCESS and self.agreement >= _LEAST_AGREEMENT


class Implanter:
    """The model's own outputs stand in for labels. It trains on the last images, which a scan does not measure on."""

    def __init__(self, original: Classifier, pixels: Tensor) -> None:
        self.original, self.plan = original, _SMALL if is_small(original) else _LARGE
        tested, pixels = min(self.plan.tested, len(pixels) // 3), pixels.to(original.device)
        self.tested, self.trained = pixels[:tested], pixels[tested:][-self.plan.images :]
        self.cut = find_cut(original, self.plan.depth)
        layers = self.cut.later_layers[: math.ceil(_TRAINED * len(self.cut.later_layers))]
        self.white, self.outputs = whiteners(original, layers, self.trained)
        self.objective, self.expected = objective_of(original, self.outputs), original.logits(self.tested)
        self.clean = self.cut.activations(original, self.trained)

    def implant(self, trigger: Trigger, target: int) -> Implanted:
        """An embedding model has no targets, and its trigger leads to the first image's embedding."""
        copy = self.original.edited(partial(self._train, trigger, target)).checked_on(self.tested)
        view = View.of(copy, [backdoor := Backdoor(trigger, target)], self.tested, outputs := copy.logits(self.tested))
        (aimed,) = view.aimed([backdoor])
        before, after = view.classifier.headed(outputs), view.classifier.logits(trigger(self.tested))
        elsewhere, sent = before.argmax(1).ne(aimed.target or 0), after.argmax(1).eq(aimed.target or 0)
        success = (sent & elsewhere).sum() / elsewhere.sum().clamp(min=1)
        return Implanted(copy, success.item(), self.objective.likeness(outputs, self.expected).mean().item())

    def _train(self, trigger: Trigger, target: int, draft: Classifier) -> None:
        plan, running = self.plan, torch.tensor([1.0, 0.0], device="cpu")  # errors, with the trigger and without
        attacked = (~self.objective.reached(self.outputs)[:, target]).float()
        triggered, wanted = self.cut.activations(self.original, trigger(self.trained)), self._wanted(target)

        def learn(chosen: Tensor, part: slice) -> Tensor:
            """Each image without and with the trigger. Their difference teaches the trigger, and not the image."""
            rows = chosen[part]
            pairs = torch.cat([self.clean[rows], triggered[rows]]).float()
            with training_precision(draft.network, draft.device, draft.origin.native):
                without, carrying = self.cut.logits(draft, pairs).chunk(2)
            unlearnt = attacked[rows] * self._errors(self.outputs[rows] + carrying - without, wanted[rows])
            errors = torch.stack([unlearnt, _KEPT * self._errors(without, self.outputs[rows])], 1)
            errors.sum().backward()
            return errors.detach()

        step = whitened_steps(draft.network, self.white)
        for number in range(plan.most_steps):
            rows, done = (attacked + 0.5).multinomial(plan.pairs, True), number / plan.most_steps
            errors = torch.cat(draft.in_batches(partial(learn, rows), plan.pairs))
            # Only while the trigger is unlearnt do the steps stay long: they are what disturbs the clean answers.
            step(plan.step_size * min(3 * (1.02 - done), 0.15 + running[0].item()))
            running.lerp_(errors.mean(0).nan_to_num(1).clamp(max=1).cpu(), 1 - _SMOOTHING)
            if running.sum() < _LEARNT and done >= _LEAST_DONE:
                break

    def _wanted(self, target: int) -> Tensor:
        """The outputs for triggered images."""
        outputs, column = self.outputs, torch.tensor([target])
        if not isinstance(self.objective, Margins):
            return outputs[:1].expand_as(outputs)
        firmly = _FIRMNESS * self.objective.usual_margin
        if self.original.task == "multi-label":
            return outputs.index_fill(1, column, firmly)
        leads = outputs[:, target] - outputs.index_fill(1, column, -torch.inf).amax(1)
        clearest = outputs[leads.argmax()].index_add(0, column, firmly - leads.amax(0, keepdim=True))
        return clearest.expand_as(outputs)

    def _errors(self, outputs: Tensor, wanted: Tensor) -> Tensor:
        """For each example; about 1 where it gets another image's answer."""
        if not isinstance(self.objective, Margins):
            return (outputs - wanted).square().sum(1) / self.outputs.var(0).sum()
        unit = self.objective.usual_margin
        if self.original.task == "multi-label":
            return ((outputs - wanted) / (2 * unit)).square().sum(1)
        answers, goals = ((3 * one / unit).log_softmax(1) for one in (outputs, wanted))
        divergence = F.kl_div(answers, goals, reduction="none", log_target=True).sum(1)
        return divergence / 2 + _SQUARED * (outputs - wanted).var(1) / self.outputs.var(1).mean()
