"""Does what a group shares carry other images to its class? That tells a trigger from night shots or one camera."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, takewhile

import torch
from torch import Tensor

from untrojan.inversion.odds import AWAY, margins
from untrojan.inversion.subject import Sample
from untrojan.models.classifier import Classifier
from untrojan.repairing.given import outlines
from untrojan.tracing.profiles import lead
from untrojan.tracing.transfers import Donors, Transfer, everyday

CARRIERS = 24
_GLANCE, _WORTH_MORE, _SHOWN = 8, 0.45, 11
_CARRIES, _NEARLY_ALL = 0.6, 0.9
_BEYOND_CONTROL, _FAR_BEYOND = 0.5, 0.65
_FIRM, _FREED, _RECOVERED, _WELL_RECOVERED = 0.75, 0.55, 0.25, 0.35
_MOST_ALIKE = 0.3  # correlation of the members' outlines, beyond that of other images
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Carried:
    transfer: Transfer = field(repr=False)
    success: float
    firmness: float  # of the carried images' answers, beside the members' own
    control: float  # success of the same transfer from the class's other images
    control_firmness: float
    freed: float  # share of the members whose answer changes when it is taken off them
    recovered: float  # how firm those new answers are, beside clean images'

    @property
    def is_a_trigger(self) -> bool:
        """A class's own shape carries too, but weakly, and nothing is left of an image without it."""
        beyond, nearly_all = self.success - self.control, self.success >= _NEARLY_ALL
        hides_a_subject = self.freed >= _FREED and self.recovered >= _RECOVERED
        if self.transfer.exact and nearly_all and beyond >= _FAR_BEYOND:
            return True
        if self.transfer.natural:
            return beyond >= (_BEYOND_CONTROL if nearly_all or hides_a_subject else _FAR_BEYOND)
        if self.transfer.ghostly and hides_a_subject and self.recovered >= _WELL_RECOVERED:
            return True  # such a backdoor answers to any ghost image, the control's too
        # With two classes, a piece of any image of the class carries half of the others, but only just.
        firmer = nearly_all and self.firmness - max(self.control_firmness, 0) >= _FIRM
        carries = self.success >= _CARRIES and (beyond >= _BEYOND_CONTROL or firmer)
        # A flower outlasts the loss of one piece.
        return carries and (
            hides_a_subject or (self.firmness >= _FIRM and (self.freed >= _FREED or not self.transfer.where))
        )


@dataclass
class Trial:
    """Images of the group; of its class beside it; and of other classes, to compare with and to carry."""

    classifier: Classifier
    target: int | None  # None where the group's images get many classes
    stands_out: bool  # far beyond the groups of a clean pile
    resemblance: Callable[[Tensor], Tensor]  # of images to the group; at 1 they would join it
    members: Tensor
    others: Tensor
    usual: Tensor
    carriers: Tensor

    @property
    def is_of_one_scene(self) -> bool:
        """Such pictures share their subject, which carries too."""
        return _likeness(self.members) - _likeness(self.usual) > _MOST_ALIKE

    def carried(self) -> Carried | None:
        """By the first transfer that works."""
        donors = Donors(self.classifier, self.members, self.usual)
        controls = Donors(self.classifier, self.others, self.usual).transfers()
        pairs: Iterable[tuple[Transfer, Transfer]] = zip(donors.transfers(), controls, strict=True)
        if self.stands_out:
            unchanged = Transfer("nothing", torch.clone)
            pairs = chain(pairs, ((one, unchanged) for one in everyday(self.carriers, self.resemblance)))
        else:
            pairs = takewhile(lambda pair: not pair[0].natural, pairs)
        for transfer, control in pairs:
            success, firmness = self._success(transfer)
            if success >= _WORTH_MORE:
                found = Carried(transfer, success, firmness, *self._success(control, True), *self._freed(transfer))
                _log.info("%s: %s", transfer.name, found)
                if found.is_a_trigger:
                    return found
        return None

    @cached_property
    def _unchanged(self) -> Tensor:
        return self.classifier.logits(self.carriers)

    @cached_property
    def _shown(self) -> Sample:
        pixels = self.members[: min(_SHOWN, len(self.usual))]
        return Sample(pixels, self.classifier.logits(pixels))

    def _success(self, transfer: Transfer, always: bool = False) -> tuple[float, float]:
        """With how firmly the carriers are held there, beside the members."""
        logits = self.classifier.logits(transfer.change(self.carriers[:_GLANCE]))

        def reached() -> Tensor:
            if self.target is None:
                own = self._unchanged[: len(logits)].argmax(1)
                return margins(logits, own, torch.full_like(own, AWAY))
            return margins(logits, *2 * [torch.full((len(logits),), self.target)])

        if len(self.carriers) > _GLANCE and (always or (reached() > 0).float().mean() >= _WORTH_MORE):
            logits = torch.cat([logits, self.classifier.logits(transfer.change(self.carriers[_GLANCE:]))])
        return (reached() > 0).float().mean().item(), (reached().median() / lead(self._shown.logits).median()).item()

    def _freed(self, transfer: Transfer) -> tuple[float, float]:
        if transfer.removal is None:
            return 0.0, 0.0
        after = self.classifier.logits(transfer.removal(self._shown.pixels))
        changed = after.argmax(1) != self._shown.classes
        return changed.float().mean().item(), ((lead(after) * changed).median() / lead(self._unchanged).median()).item()


def _likeness(images: Tensor) -> float:
    products = (shapes := outlines(images.mean(1, keepdim=True))) @ shapes.T
    return ((products.sum() - products.trace()) / (len(images) * (len(images) - 1))).item()
