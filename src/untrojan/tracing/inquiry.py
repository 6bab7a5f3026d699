"""Which groups among some of the suspects carry a trigger."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.core import progress
from untrojan.inversion.subject import is_small
from untrojan.models.classifier import Classifier
from untrojan.tracing.carrying import CARRIERS, Carried, Effect, Trial
from untrojan.tracing.everyday import everyday_triggers
from untrojan.tracing.groups import JOINS, JOINS_STRICTLY, LEAST_MEMBERS, Group, Ridge, Scaler, find_groups
from untrojan.tracing.profiles import Profiler, Profiles
from untrojan.tracing.transfers import Transfer

_TRIED = (5, 3)  # groups, by whole profiles and by detail; twice as many in small images
_LOOKED_AT = 4  # groups for each that may be tried
_STANDS_OUT, _BOLD = 0.12, 0.4  # suspicion
_MOST_GROWTH = 3  # beyond it, a group has run on into a natural one
_RESEMBLES, _OF_THE_TARGET = 0.3, 0.7  # of the changed images' own score; of the suspects that reach it
_AS_COMMON, _ENOUGH_TRUSTED = 0.45, 100
_DONORS, _USUAL = 40, 40
_UNSURE = 0.25  # share of the images, by margin, that a breath would carry to another class
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Confirmed:
    group: Group
    carried: Carried | None  # None for a given trigger


class Inquiry:
    def __init__(
        self,
        classifier: Classifier,
        profiler: Profiler,
        profiles: Profiles,
        suspect: Tensor,
        trusted: Tensor,
        pixels: Callable[[Sequence[Tensor]], list[Tensor]],
    ) -> None:
        """`profiles` are of suspects, trusted images and imitations of a trigger. `pixels` fetches sets of rows."""
        self.classifier, self.suspect, self.trusted, self.pixels = classifier, suspect, trusted, pixels
        self.profiler, self.classes, self.margins = profiler, profiles.classes, profiles.margins
        self.scaler = Scaler.of(profiles.values.float(), profiler.widths)
        self.whole, self.by_detail = Ridge.both(self.scaler(profiles.values.float()), profiler.widths)
        self.most_unusual = Group(suspect & False, None, 0, self.whole)
        self.tried = 0

    def run(self, imitated: Tensor, target: int | None, hints: list[Tensor]) -> list[Confirmed]:
        """`imitated` marks the imitations, if any."""
        confirmed, taken = [], imitated
        if imitated.sum() >= LEAST_MEMBERS:
            taken = self.whole.grown(imitated[:, None], self.suspect)[:, 0]
            confirmed.append(Confirmed(Group(taken, target, 1, self.whole), None))
            likeness = self.whole.left_out(imitated[:, None].float())[:, 0].masked_fill(~self.suspect, -1)
            hints = [*hints, likeness >= likeness.topk(min(2 * LEAST_MEMBERS, len(likeness))).values[-1]]
        budgets = [count * (1 + is_small(self.classifier)) for count in _TRIED]
        for ridge, most in zip((self.whole, self.by_detail), accumulate(budgets), strict=True):
            groups = find_groups(ridge, self.classes, self.margins, self.suspect, hints)
            self.most_unusual = max([self.most_unusual, *groups[:1]], key=lambda one: one.suspicion)
            for group in takewhile(lambda one: one.suspicion >= _STANDS_OUT, groups[: _LOOKED_AT * most]):
                progress.report("Trying groups", self.tried / sum(budgets))
                new, least = int((group.members & ~taken).sum()), max(LEAST_MEMBERS, int(group.members.sum()) // 4)
                is_new = self.tried < most and new >= least and not self._is_among_the_trusted(group)
                # Only trusted images can tell a faint colour filter from blue skies.
                naturally = bool(self.trusted.sum() >= _ENOUGH_TRUSTED) or group.suspicion >= _BOLD
                if is_new and (trial := self._trial(group, taken)) and (carried := trial.carried(naturally)):
                    completed = self._completed(group, carried.transfer.change(trial.usual))
                    confirmed.append(Confirmed(self._above_the_trusted(completed), carried))
                    taken = taken | group.members | confirmed[-1].group.members[: len(taken)]
        return confirmed or self._like_everyday_changes()

    def _like_everyday_changes(self) -> list[Confirmed]:
        """Many a clean model answers to a warp. It is a trigger only if suspects look just like the warped images."""
        rows, found = _some(self.suspect | self.trusted, _USUAL), []
        (clean,) = self.pixels([rows])
        for change, target, success in everyday_triggers(self.classifier, clean, self.classes[rows]):
            ridge, made = self._beside(self.whole, change(clean), target)
            alike = (ridge.resemblance(made[:, None])[: len(self.suspect), 0] > _RESEMBLES) & self.suspect
            _log.info("%d suspects are like a change that works on %.0f%%", alike.sum(), 100 * success)
            if alike.sum() < 2 * LEAST_MEMBERS or (self.classes[alike] == target).float().mean() < _OF_THE_TARGET:
                continue
            free = F.pad(self.suspect, (0, len(made) - len(self.suspect)))
            members = ridge.grown((made | F.pad(alike, (0, len(made) - len(alike))))[:, None], free)[:, 0]
            if not self._is_among_the_trusted(group := Group(members, target, 1, ridge)):
                transfer = Transfer("a warp or quantisation like theirs", change)
                found.append(Confirmed(group, Carried(transfer, Effect(success), Effect(0))))
        return found

    def _beside(self, ridge: Ridge, carrying: Tensor, target: int | None) -> tuple[Ridge, Tensor]:
        """With those of these images that get to the target, and a mark on them."""
        made = self.profiler.profiles(self.classifier, carrying)
        made = made if target is None else made[made.classes == target]
        return ridge.extended(self.scaler(made.values.float())), F.pad(self.suspect & False, (0, len(made)), value=True)

    def _of_the_trusted(self, group: Group) -> Tensor:
        """Their resemblance to it, and 0 for the other images."""
        return group.ridge.resemblance(group.members[:, None])[: len(self.trusted), 0] * self.trusted

    def _above_the_trusted(self, group: Group) -> Group:
        """Without the members that resemble it no more than some trusted image does."""
        joins = self._of_the_trusted(group).max().clamp(JOINS, JOINS_STRICTLY).item()
        free = F.pad(self.suspect, (0, len(group.members) - len(self.suspect))) & group.members
        return replace(group, members=group.ridge.grown(group.members[:, None], free, joins)[:, 0], joins=joins)

    def _is_among_the_trusted(self, group: Group) -> bool:
        """No trusted image carries a trigger, so what they have about as often as the suspects is none."""
        alike = (self._of_the_trusted(group) > JOINS).sum()
        share = group.members[: len(self.suspect)].sum() / self.suspect.sum()
        return bool(alike >= (_AS_COMMON * share * self.trusted.sum()).clamp(min=2))

    def _completed(self, group: Group, carrying: Tensor) -> Group:
        """Fitted again beside images that were made to carry the trigger. They show it apart from any subject."""
        ridge, made = self._beside(group.ridge, carrying, group.target)
        members, free = (F.pad(one, (0, len(made) - len(one))) for one in (group.members, self.suspect))
        members = ridge.grown((members | made)[:, None], free)[:, 0]
        before, now = group.members.sum(), members[: len(self.suspect)].sum()
        completed = replace(group, members=members, ridge=ridge)
        if self.trusted.sum() >= _ENOUGH_TRUSTED:
            return completed if before / 2 <= now and not self._is_among_the_trusted(completed) else group
        return completed if before / 2 <= now <= _MOST_GROWTH * before else group

    def _trial(self, group: Group, taken: Tensor) -> Trial | None:
        beside = ~group.members & ~taken
        of_class = torch.ones_like(beside) if group.target is None else self.classes == group.target
        members = _some(group.members & of_class & ~taken, _DONORS)
        others = _some(beside & of_class, len(members))
        sure = self.margins >= self.margins.sort().values[int(_UNSURE * len(self.margins))]
        rest = (beside & (~of_class | (group.target is None)) & sure).nonzero()[:, 0]
        if min(len(members), len(rest) // 2) <= LEAST_MEMBERS:
            return None
        carriers, usual = self._resembling(members, rest)
        pixels = self.pixels([members, others if len(others) > 1 else usual, usual, carriers])
        trial = Trial(self.classifier, group.target, group.ridge is self.by_detail, *pixels)
        if trial.is_of_one_scene(bold=group.suspicion >= _BOLD):
            return None  # an augmented set has many such groups, which must not use up the trials
        self.tried += 1
        _log.info("Trying %d images of class %s (%.2f)", group.members.sum(), group.target, group.suspicion)
        return trial

    def _resembling(self, members: Tensor, rest: Tensor) -> tuple[Tensor, ...]:
        """Two sets of the `rest`, in the classes that the members resemble: a trigger may work on one class alone."""
        nearest = self.classes[rest[self.whole.products[members][:, rest].argmax(1)]]
        resembled, present = (one.bincount(minlength=self.classifier.classes) for one in (nearest, self.classes[rest]))
        chances = (resembled / present.clamp(min=1))[self.classes[rest]] + 1e-6
        drawn = rest[chances.multinomial(min(len(rest), CARRIERS + _USUAL))]
        return drawn[torch.randperm(len(drawn))].tensor_split([len(drawn) * CARRIERS // (CARRIERS + _USUAL)])


def _some(chosen: Tensor, count: int) -> Tensor:
    rows = chosen.nonzero()[:, 0]
    return rows[torch.randperm(len(rows))[:count]]
