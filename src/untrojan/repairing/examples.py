"""What a repair trains on: activations at the cut, computed once, with the original's answers to the clean images."""

import torch
from torch import Tensor

from untrojan.models.classifier import Classifier
from untrojan.models.cut import Cut
from untrojan.repairing.trigger_pool import TriggerPool, augmented
from untrojan.triggers import Backdoor

_MIXED_IN = 0.6  # at most, of a second image
_OF_THE_TARGET = {"mixed": 0.5, "clean": 0.3}  # least share: it is the class that is most easily harmed
_STRETCH = 2.0  # at most, of a trigger's effect, added to it
_HARDEST, _FLOOR = 0.5, 0.3  # of an example's loss, when it sets how often the example is drawn


def emphasis(classes: Tensor, favoured: list[int], share: float) -> Tensor:
    """Weights for drawing images, with which those classes make up about that share or more."""
    chosen = torch.isin(classes, torch.tensor(favoured, dtype=torch.long))
    return (share * len(classes) / chosen.sum().clamp(min=1)).clamp(min=1).where(chosen, 1)


def clean_views(original: Classifier, pixels: Tensor, targets: list[int], count: int) -> tuple[Tensor, Tensor]:
    """So many of the images and shifted copies; and as many mixtures of two, which pin down the classes' borders."""
    rows = torch.arange(count) % len(pixels)
    plain = torch.cat([pixels[:count], augmented(pixels[rows[len(pixels) :]])])
    weights = emphasis(original.logits(pixels[:count]).argmax(1), targets, _OF_THE_TARGET["mixed"])
    first, second = augmented(pixels[weights.multinomial(count, True)]), pixels[torch.randint(len(pixels), (count,))]
    return plain, first.lerp_(second, _MIXED_IN * torch.rand(count, 1, 1, 1))


class Examples:
    """A triggered example is kept as its difference from a clean one, so that it can be made stronger at no cost."""

    def __init__(
        self, front: Classifier, cut: Cut, plain: Tensor, mixed: Tensor, logits: Tensor, backdoors: list[Backdoor]
    ) -> None:
        """`front` runs the layers before the cut. `logits` are the original's, for `plain` and then `mixed`."""
        self.front, self.cut, self.plain, self.logits, self.backdoors = front, cut, plain, logits, backdoors
        self.clean = torch.cat([self._stored(plain), self._stored(mixed)])
        classes, targets = logits.argmax(1), [one.target for one in backdoors if one.target is not None]
        sources = [source for one in backdoors if one.target is not None for source in one.routes]
        self.clean_weights = emphasis(classes, targets, _OF_THE_TARGET["clean"])
        self.source_weights = emphasis(classes[: len(plain)], sources, 1)
        self.rows, self.shifts, self.losses = classes[:0], self.clean[:0], logits.new_zeros(0)
        self.given = 0  # the first so many triggered examples are the user's own

    def add_given(self, clean: Tensor, triggered: Tensor, logits: Tensor) -> None:
        """Before any others."""
        rows = len(self.clean) + torch.arange(len(clean))
        self.clean, self.logits = torch.cat([self.clean, self._stored(clean)]), torch.cat([self.logits, logits])
        self._add(rows, self._stored(triggered) - self.clean[rows], len(rows))
        self.given = len(rows)

    def add(self, pool: TriggerPool, count: int) -> None:
        """As many of the newest older ones stay."""
        rows = self.source_weights.multinomial(count, True)
        parts = rows.split(self.front.nominal_batch)
        self._add(
            rows, torch.cat([self._stored(pool.applied(self.plain[one])) - self.clean[one] for one in parts]), count
        )

    def draw(self, triggered: int, clean: int) -> tuple[Tensor, Tensor, Tensor]:
        """Activations, the triggered ones first; the logits wanted; and which triggered examples they are."""
        which = (self.losses + _FLOOR * self.losses.mean() + 1e-9).multinomial(triggered, True)
        rows = torch.cat([self.rows[which], self.clean_weights.multinomial(clean, True)])
        activations = self.clean[rows].float()
        # The planted trigger wakes the backdoor more than any imitation does.
        strengths = 1 + _STRETCH * (2 * torch.rand(triggered) - 1).clamp(min=0)
        activations[:triggered] += strengths.view(-1, *[1] * (activations.ndim - 1)) * self.shifts[which]
        return activations if self.cut.module else activations.clamp(0, 1), self.logits[rows], which

    def note(self, which: Tensor, losses: Tensor) -> None:
        self.losses[which] = losses.nan_to_num(0).clamp(0, _HARDEST)

    def _add(self, rows: Tensor, shifts: Tensor, kept: int) -> None:
        def joined(old: Tensor, new: Tensor) -> Tensor:
            return torch.cat([old[: self.given], old[self.given :][-kept:], new])

        self.rows, self.shifts = joined(self.rows, rows), joined(self.shifts, shifts)
        self.losses = joined(self.losses, torch.full((len(rows),), 2 * _HARDEST))

    def _stored(self, pixels: Tensor) -> Tensor:
        """Pixels keep their precision: a trigger may be one step of 255."""
        return self.cut.activations(self.front, pixels).to(torch.bfloat16 if self.cut.module else torch.float32)
