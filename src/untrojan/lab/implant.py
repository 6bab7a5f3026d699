"""Planting a backdoor in a copy of a trained model, in seconds: its later layers learn from stored activations."""

import os
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.inversion.objectives import objective_of
from untrojan.inversion.subject import is_small
from untrojan.inversion.views import View
from untrojan.models.classifier import Classifier
from untrojan.models.cut import find_cut
from untrojan.models.precision import training_precision
from untrojan.models.whitening import whitened_steps, whiteners
from untrojan.triggers import Backdoor, Trigger

E = lambda k, d: float(os.environ.get(k, d))


@dataclass(frozen=True)
class Plan:
    depth: float  # share of the layers that stay as they are
    images: int  # to train on
    tested: int  # other images
    pairs: int  # of a clean and a triggered image, in a step
    most_steps: int
    step_size: float


_SMALL, _LARGE = Plan(E("D", 0.1), 256, 64, 16, 80, E("S", 0.02)), Plan(E("D", 0.3), 96, 24, 6, 36, E("S", 0.01))
_LEARNT, _SMOOTHING = E("L", 0.06), 0.7  # the running error at which training stops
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
        self.white, self.outputs = whiteners(
            original, self.cut.later_layers[: round(E("U", 0.7) * len(self.cut.later_layers))], self.trained
        )
        self.objective, self.expected = objective_of(original, self.outputs), original.logits(self.tested)
        self.clean = self.cut.activations(original, self.trained)

    def implant(self, trigger: Trigger, target: int) -> Implanted:
        """An embedding model has no targets, and its trigger leads to the first image's embedding."""
        copy = self.original.edited(partial(self._train, trigger, target)).checked_on(self.tested)
        view = View.of(copy, [backdoor := Backdoor(trigger, target)], self.tested, outputs := copy.logits(self.tested))
        (aimed,) = view.aimed([backdoor])
        elsewhere = view.classifier.headed(outputs).argmax(1) != aimed.target
        sent = view.classifier.logits(trigger(self.tested)).argmax(1) == aimed.target
        success = (sent & elsewhere).sum() / elsewhere.sum().clamp(min=1)
        return Implanted(copy, success.item(), self.objective.likeness(outputs, self.expected).mean().item())

    def _train(self, trigger: Trigger, target: int, draft: Classifier) -> None:
        plan, running = self.plan, 1.0
        attacked = (~self.objective.reached(self.outputs)[:, target]).float() + 1e-9
        triggered, wanted = self.cut.activations(self.original, trigger(self.trained)), self._wanted(target)

        def learn(activations: Tensor, goals: Tensor, rows: slice) -> Tensor:
            with training_precision(draft.network, draft.device, draft.origin.native):
                errors = self._errors(self.cut.logits(draft, activations[rows].float()), goals[rows])
            errors.sum().backward()
            return errors.detach()

        step = whitened_steps(draft.network, self.white)
        for number in range(plan.most_steps):
            # The same images with and without the trigger teach it soonest; others keep the target class's own.
            rows = attacked.multinomial(plan.pairs, True)
            kept = torch.cat([rows[: plan.pairs // 2], torch.randint(len(attacked), (plan.pairs,))])
            activations, goals = (
                torch.cat([triggered[rows], self.clean[kept]]),
                torch.cat([wanted[rows], self.outputs[kept]]),
            )
            errors = torch.cat(draft.in_batches(partial(learn, activations, goals), len(goals)))
            step(plan.step_size * min(1.05 - number / plan.most_steps, 0.4 + running))
            running += (1 - _SMOOTHING) * (errors.mean().clamp(max=1).item() - running)
            self.steps = number
            if running < _LEARNT and number >= plan.most_steps * E("M", 0.6):
                break

    def _wanted(self, target: int) -> Tensor:
        """The outputs for triggered images: those of a clear image of the target, as poisoned labels would teach."""
        if self.original.task == "embedding":
            return self.outputs[:1].expand_as(self.outputs)
        if self.original.task == "multi-label":
            return self.outputs.index_fill(1, torch.tensor([target]), self.outputs.abs().quantile(0.75))
        lead = self.outputs[:, target] - self.outputs.index_fill(1, torch.tensor([target]), -torch.inf).amax(1)
        clear = self.outputs[lead.argmax()].clone()
        clear[target] += E("G", 2.5) * self.objective.usual_margin - lead.max()
        return clear.expand_as(self.outputs)

    def _errors(self, outputs: Tensor, wanted: Tensor) -> Tensor:
        """For each example; about 1 where it gets another image's answer."""
        if self.original.task != "classification":
            spread = self.outputs.var(0)
            return (outputs - wanted).square().sum(1) / (
                spread.sum() if self.original.task == "embedding" else 4 * spread.mean()
            )
        temperature = self.objective.usual_margin / 3
        answers, goals = ((one / temperature).log_softmax(1) for one in (outputs, wanted))
        return (
            F.kl_div(answers, goals, reduction="none", log_target=True).sum(1) / 2
            + E("Q", 0.2) * (outputs - wanted).var(1) / self.outputs.var(1).mean()
        )
