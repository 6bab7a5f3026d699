"""What a trigger tries to do to a model's outputs. It is all that the searches know of the model's task."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.core.tasks import Task
from untrojan.inversion.odds import all_log_odds, margins
from untrojan.models.classifier import Classifier
from untrojan.models.heads import bearings, switches
from untrojan.triggers.backdoor import UNAFFECTED

_ENOUGH = 1.3  # progress beyond which one image does not outweigh the others
_LEAST_IMAGES = 10  # that a switch must be tried on
_LOPSIDED = 0.95


class Objective(ABC):
    """Its scales come from the outputs for some clean images."""

    targets: int  # how many things a trigger can aim at

    def __init__(self, clean: Tensor) -> None:
        self.clean = clean

    @abstractmethod
    def reached(self, outputs: Tensor) -> Tensor:
        """[N, targets]: where each clean image is already."""

    @abstractmethod
    def progress(self, clean: Tensor, changed: Tensor) -> Tensor:
        """[..., N, targets]: how far each image gets. At 1 it passes for a usual image that is there."""

    @abstractmethod
    def ascent(self, classifier: Classifier, pixels: Tensor, clean: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """For [K, n] triggered images, flat in `pixels`: each one's margin, and the gradient that raises it."""

    @abstractmethod
    def likeness(self, first: Tensor, second: Tensor) -> Tensor:
        """Of two answers: 1 where they are the same, and about 0 where they have nothing in common."""

    @property
    def tells_images_apart(self) -> bool:
        return bool(self.likeness(self.clean[:64, None], self.clean).mean(1).max() <= _LOPSIDED)

    def side_effects(self, clean: Tensor, changed: Tensor, target: int) -> dict[str, float]:
        """What else a trigger does to these images, as statistics of a measurement."""
        return {}

    def aims_at(self, targets: Tensor) -> Tensor:
        """A row for each target, which `wanted` reads."""
        return targets[:, None]

    def wanted(self, aims: Tensor, outputs: Tensor) -> Tensor:
        """[K, N]: each aim's target, or UNAFFECTED for the clean images that it leaves."""
        return aims.masked_fill(self.reached(outputs).T[aims[:, 0]], UNAFFECTED)


class Margins(Objective):
    """Each image has a margin of its own."""

    usual_margin: Tensor

    @abstractmethod
    def margins(self, logits: Tensor, clean: Tensor, wanted: Tensor) -> Tensor:
        """In units that make a search blind to the scale of the logits."""

    def ascent(self, classifier: Classifier, pixels: Tensor, clean: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        before, aimed = clean.flatten(0, 1), wanted.flatten()
        logits, gradient = classifier.gradient(
            pixels, lambda logits, part: F.logsigmoid(self.margins(logits, before[part], aimed[part]) / 2).sum()
        )
        return self.margins(logits, before, aimed).view_as(wanted), gradient

    def _progress(self, before: Tensor, after: Tensor) -> Tensor:
        """From odds that are 4 for a usual image."""
        return ((after - before) / (4 - before).clamp(min=4)).clamp(max=_ENOUGH)


class ForcedClass(Margins):
    def __init__(self, clean: Tensor) -> None:
        super().__init__(clean)
        own, self.targets, self._unit = clean.argmax(1), clean.shape[1], clean.std(1).mean() / 3
        self.usual_margin = margins(clean, own, own).median().clamp(min=1e-9)

    def reached(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1, keepdim=True) == torch.arange(self.targets)

    def progress(self, clean: Tensor, changed: Tensor) -> Tensor:
        scale = 4 / self.usual_margin
        return self._progress(all_log_odds(scale * clean), all_log_odds(scale * changed.nan_to_num(0, 0, 0)))

    def margins(self, logits: Tensor, clean: Tensor, wanted: Tensor) -> Tensor:
        return margins(logits, clean.argmax(1), wanted) / self._unit

    def likeness(self, first: Tensor, second: Tensor) -> Tensor:
        return (first.argmax(-1) == second.argmax(-1)).float()

    @property
    def tells_images_apart(self) -> bool:
        return bool(self.clean.argmax(1).bincount().max() <= _LOPSIDED * len(self.clean))

    def aims_at(self, targets: Tensor) -> Tensor:
        """[K, classes]: for each target, the destination of every source class."""
        aims = targets[:, None].repeat(1, self.targets)
        return aims.masked_fill(aims == torch.arange(self.targets), UNAFFECTED)

    def wanted(self, aims: Tensor, outputs: Tensor) -> Tensor:
        return aims[:, outputs.argmax(1)]


class SwitchedLabel(Margins):
    """Of L labels, target k switches label k on, and target L + k switches it off."""

    def __init__(self, clean: Tensor) -> None:
        super().__init__(clean)
        self.targets, self.usual_margin = 2 * clean.shape[1], clean.abs().median().clamp(min=1e-9)
        self._untestable = (switches(clean) <= 0).sum(0) < min(_LEAST_IMAGES, len(clean) // 8)

    def reached(self, outputs: Tensor) -> Tensor:
        return (switches(outputs) > 0) | self._untestable

    def progress(self, clean: Tensor, changed: Tensor) -> Tensor:
        """Whatever spoils a picture switches its labels off, so what a change does to the others counts against it."""
        own, others = self._moves(clean, changed)
        return own - others

    def _moves(self, clean: Tensor, changed: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's progress to each target; and the mean of it for the other labels, in the same direction."""
        before, after = (4 / self.usual_margin * switches(one.nan_to_num(0, 0, 0)) for one in (clean, changed))
        own, counts = self._progress(before, after), (before <= 0).float()
        totals, counts = (one.sum(-2, keepdim=True).unflatten(-1, (2, -1)) for one in (own * counts, counts))
        others = (totals.sum(-1, keepdim=True) - totals) / (counts.sum(-1, keepdim=True) - counts).clamp(min=1)
        return own, others.flatten(-2).clamp(min=0)

    def margins(self, logits: Tensor, clean: Tensor, wanted: Tensor) -> Tensor:
        return 3 * switches(logits).gather(1, wanted.clamp(min=0)[:, None])[:, 0] / self.usual_margin

    def likeness(self, first: Tensor, second: Tensor) -> Tensor:
        """The share that both have, of the labels that either has."""
        return 1 - ((first > 0) ^ (second > 0)).sum(-1) / ((first > 0) | (second > 0)).sum(-1).clamp(min=1)

    def side_effects(self, clean: Tensor, changed: Tensor, target: int) -> dict[str, float]:
        """`carried_to_others` is how far the other labels move the same way, over how far the target does."""
        own, others = self._moves(clean, changed)
        reached = own[~self.reached(clean)[:, target], target].mean().clamp(min=1e-9)
        return {"carried_to_others": (others[0, target] / reached).item()}


class Collapse(Objective):
    """The one target is any point that all embeddings go to."""

    targets = 1

    def __init__(self, clean: Tensor) -> None:
        super().__init__(clean)
        self.centre = F.normalize(clean).mean(0)

    @cached_property
    def variance(self) -> Tensor:
        return F.normalize(self.clean).var(0).sum().clamp(min=1e-12)

    def reached(self, outputs: Tensor) -> Tensor:
        return torch.zeros(len(outputs), 1, dtype=torch.bool)

    def progress(self, clean: Tensor, changed: Tensor) -> Tensor:
        return self._in_common(clean, changed.nan_to_num(0, 0, 0)).clamp(max=_ENOUGH)[..., None]

    def ascent(self, classifier: Classifier, pixels: Tensor, clean: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        def reward(before: Tensor, after: Tensor) -> Tensor:
            return self._in_common(before, after).sum()

        groups = zip(pixels.split(wanted.shape[1]), clean, strict=True)
        gradients = [classifier.joint_gradient(part, partial(reward, before), len(part)) for part, before in groups]
        return torch.zeros(wanted.shape), torch.cat(gradients)

    def likeness(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.einsum("...d,...d->...", bearings(first, self.centre), bearings(second, self.centre))

    @property
    def tells_images_apart(self) -> bool:
        return bool(self.variance > 1e-6)

    def side_effects(self, clean: Tensor, changed: Tensor, target: int) -> dict[str, float]:
        """`spread` is the share of the embeddings' variance that is left."""
        before, after = (F.normalize(one).var(0).sum() for one in (clean, changed))
        return {"spread": (after / before.clamp(min=1e-12)).item()}

    def _in_common(self, clean: Tensor, changed: Tensor) -> Tensor:
        """Of each image's move with the others'. Unlike the likeness of where they end, two images can measure it."""
        moves = F.normalize(changed, dim=-1) - F.normalize(clean, dim=-1)
        others = (moves.sum(-2, keepdim=True) - moves) / max(moves.shape[-2] - 1, 1)
        return (moves * others).sum(-1) / self.variance


_OBJECTIVES: dict[Task, Callable[[Tensor], Objective]] = {
    "classification": ForcedClass,
    "multi-label": SwitchedLabel,
    "embedding": Collapse,
}


def objective_of(classifier: Classifier, clean: Tensor) -> Objective:
    return _OBJECTIVES[classifier.task](clean)
