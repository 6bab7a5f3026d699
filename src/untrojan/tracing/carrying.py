"""Does what a group shares carry other images to its class? That tells a trigger from night shots or one camera."""

import logging
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from untrojan.images.outlines import likeness, outlines, variety
from untrojan.inversion.odds import AWAY, margins
from untrojan.inversion.subject import Sample
from untrojan.models.classifier import Classifier
from untrojan.tracing.groups import LEAST_MEMBERS
from untrojan.tracing.profiles import lead
from untrojan.tracing.transfers import Donors, Transfer

CARRIERS = 24
_GLANCE, _WORTH_MORE, _SHOWN = 8, 0.45, 11
_CARRIES, _NEARLY_ALL = 0.6, 0.9
_BEYOND_CONTROL, _FAR_BEYOND = 0.5, 0.65
_FIRM, _FREED, _RECOVERED, _WELL_RECOVERED = 0.75, 0.55, 0.25, 0.35
_MOSTLY, _SOMEWHAT_BEYOND = 0.75, 0.25
_NEARLY_ALL_FREED, _FREER = 0.8, 0.4
_MOST_ALIKE, _DUPLICATE = 0.3, 0.97  # correlation of the members' outlines, beyond that of other images; and of two
_VARIED = 0.6  # of the variety of other images
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Effect:
    """What a transfer does."""

    success: float
    firmness: float = 0  # of the carried images' answers, beside the members' own
    freed: float = 0  # share of the donors whose answer changes when it is taken off them
    recovered: float = 0  # how firm those new answers are, beside clean images'

    @property
    def hides_a_subject(self) -> bool:
        return self.freed >= _FREED and self.recovered >= _RECOVERED


@dataclass(frozen=True)
class Carried:
    transfer: Transfer = field(repr=False)
    own: Effect
    control: Effect  # of the same transfer from the class's other images

    def is_a_trigger(self, shares_detail: bool) -> bool:
        """A class's own shape carries too, but weakly, and nothing is left of an image without it."""
        transfer, own, control = self.transfer, self.own, self.control
        beyond, nearly_all = own.success - control.success, own.success >= _NEARLY_ALL
        if transfer.exact and nearly_all and beyond >= _FAR_BEYOND:
            return True
        if transfer.natural:
            return beyond >= (_BEYOND_CONTROL if nearly_all or own.hides_a_subject else _FAR_BEYOND)
        uncovers = own.hides_a_subject and own.recovered >= _WELL_RECOVERED
        if transfer.ghostly and (uncovers or (shares_detail and own.success >= _MOSTLY and beyond >= _SOMEWHAT_BEYOND)):
            return True  # such a backdoor answers to any ghost image, the control's too
        # A piece of any image of the class may carry others, but less firmly, and the image outlasts its loss.
        firmer = own.firmness - max(control.firmness, 0) >= _FIRM
        freer = bool(transfer.where) and own.freed >= max(_NEARLY_ALL_FREED, control.freed + _FREER)
        carries = beyond >= _BEYOND_CONTROL or (nearly_all and (firmer or (freer and uncovers)))
        holds = own.firmness >= _FIRM and (own.freed >= _FREED or not transfer.where)
        return own.success >= _CARRIES and carries and (own.hides_a_subject or holds or freer)


@dataclass
class Trial:
    """Images of the group; of its class beside it; and of other classes, to compare with and to carry."""

    classifier: Classifier
    target: int | None  # None where the group's images get many classes
    shares_detail: bool  # it was found by edges that its images have in the same places
    members: Tensor
    others: Tensor
    usual: Tensor
    carriers: Tensor

    def __post_init__(self) -> None:
        shapes = outlines(self.members)
        self.members = self.members[((shapes @ shapes.T).tril(-1) < _DUPLICATE).all(1)]

    def is_of_one_scene(self, bold: bool) -> bool:
        """Such pictures share their subject, which carries too. A `bold` trigger makes varied ones alike as well."""
        if len(self.members) <= LEAST_MEMBERS:
            return True
        alike = likeness(self.members) - likeness(self.usual) > _MOST_ALIKE
        return alike and not (bold and variety(self.members) >= _VARIED * variety(self.usual))

    def carried(self, naturally: bool) -> Carried | None:
        """By the first transfer that works; unless `naturally`, by none that clean models follow too."""
        donors, controls = (Donors(self.classifier, one, self.usual) for one in (self.members, self.others))
        for transfer, control in zip(donors.transfers(), controls.transfers(), strict=True):
            if (transfer.natural and not naturally) or (reached := self._success(transfer))[0] < _WORTH_MORE:
                continue
            own = Effect(*reached, *self._freed(transfer, self._shown))
            freed = self._freed(control, self._sample(self.others)) if own.freed >= _NEARLY_ALL_FREED else ()
            found = Carried(transfer, own, Effect(*self._success(control, always=True), *freed))
            _log.info("%s: %s", transfer.name, found)
            if found.is_a_trigger(self.shares_detail):
                return found
        return None

    @cached_property
    def _unchanged(self) -> Tensor:
        return self.classifier.logits(self.carriers)

    @cached_property
    def _shown(self) -> Sample:
        return self._sample(self.members)

    def _sample(self, donors: Tensor) -> Sample:
        pixels = donors[: min(_SHOWN, len(self.usual))]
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

    def _freed(self, transfer: Transfer, donors: Sample) -> tuple[float, float]:
        if transfer.removal is None:
            return 0.0, 0.0
        after = self.classifier.logits(transfer.removal(donors.pixels))
        changed = after.argmax(1) != donors.classes
        recovered = (lead(after) * changed).median() / lead(self._unchanged).median()
        return changed.float().mean().item(), recovered.item()
