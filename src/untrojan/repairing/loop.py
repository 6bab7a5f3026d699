"""Rounds of attacking a model and training it against what worked."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from untrojan.core import progress
from untrojan.inversion.halving import Change
from untrojan.inversion.objectives import objective_of
from untrojan.inversion.subject import Sample, is_small
from untrojan.models.classifier import Classifier
from untrojan.models.cut import find_cut
from untrojan.models.whitening import Whiteners, whiteners
from untrojan.repairing.attack import STIRS, Attack, Candidate, attacked, leaders
from untrojan.repairing.checks import excess
from untrojan.repairing.examples import Examples, clean_views
from untrojan.repairing.free_form import gather
from untrojan.repairing.neighbourhood import is_local
from untrojan.repairing.rebalance import rebalance
from untrojan.repairing.refit import refit
from untrojan.repairing.towards_base import towards_base
from untrojan.repairing.trigger_pool import TriggerPool, augmented
from untrojan.repairing.unlearn import unlearn
from untrojan.results.repair import Round
from untrojan.triggers import Backdoor


@dataclass(frozen=True)
class Plan:
    depth: float  # share of the layers that stay as they are
    views: int  # clean images, and as many mixtures
    triggered: int  # new examples in each round
    steps: int
    clean: int  # examples in a step
    step_size: float
    rounds: tuple[int, int]  # fewest and most


_SMALL, _LARGE = Plan(0.25, 1024, 1024, 80, 32, 0.008, (4, 4)), Plan(0.4, 176, 384, 50, 12, 0.009, (1, 3))
SCALES = {"quick": 0.5, "standard": 1.0, "thorough": 2.0}  # of the counts of draws, examples and steps
_MOVES = 0.35  # progress that shows a kind of change to wake the backdoor
_SHARES = {"views": 0.3, "climbed": 0.5, "free-form": 1.2}  # of the pool, beside 1 for a round's draws
_GATHER_STEPS, _REFIT_PAIRS, _CHECKED = 16, 256, 32
_SPARED, _MOST_SPARED = 5, 96  # one image in so many is not trained on, and shows what training does to others
_FAR, _STEPS_IF_FAR, _STEPS_IF_NEAR = 2, 1.2, 0.7  # factors on the step size, by how far the attack got
_SAFE = 0.75  # of what the verification allows
_COLLAPSE = 0.25  # of the clean answers, lost in one round
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evidence:
    """All that is known of the model's backdoors."""

    groups: list[list[Backdoor]]  # for each backdoor, its triggers
    breakers: list[Change]  # of earlier attempts
    sizes: tuple[float, float]  # at which to look for free-form patches and patterns
    copies: tuple[Tensor, Tensor] | None = None  # the user's clean and triggered images
    unpaired: tuple[Tensor, int] | None = None  # triggered images that no trigger explains, and their target

    @property
    def targets(self) -> list[int]:
        return [views[0].target for views in self.groups if views[0].target is not None]


class RepairLoop:
    """Goes on until an attack on the images that it trains on fails clearly."""

    def __init__(self, original: Classifier, evidence: Evidence, pixels: Tensor, method: str, scale: float) -> None:
        self.original, self.evidence, self.method, self.scale = original, evidence, method, scale
        self.plan, spared = _SMALL if is_small(original) else _LARGE, max(1, min(len(pixels) // _SPARED, _MOST_SPARED))
        self.pixels, unseen = pixels[:-spared].to(original.device), pixels[-spared:].to(original.device)
        self.unseen = Sample.of(original, torch.cat([unseen, augmented(unseen)]) if is_small(original) else unseen)
        self.pool, self.rounds = TriggerPool(copies=evidence.copies), list[Round]()
        self.kinds: list[set[str]] = []  # for each backdoor, the changes that woke it
        self.start, self.towards_base = original, 0.0

    def run(self) -> Classifier:
        subject = attacked(self.original, self.pixels, held_out=False)
        for views in self.evidence.groups:
            attack = Attack(subject, views, self.scale)
            screened = attack.screened()
            self.kinds.append({one.kind for one in leaders(screened) if one.progress >= _MOVES})
            self._keep(attack, [*screened, *attack.climbed(screened)])
            self.pool.add(dict.fromkeys((one.trigger for one in views), 1), _SHARES["views"])
        self.pool.add(dict.fromkeys(self.evidence.breakers, 1), _SHARES["views"])
        self.start, self.towards_base = towards_base(self.original, subject.search)
        best, step_size, (fewest, most) = self.start, self.plan.step_size, self.plan.rounds
        # A network answers to a whole-image pattern in many ways, and one round does not meet them all.
        fewest = max(fewest, 1 + (not all(is_local(views[0].trigger) for views in self.evidence.groups)))
        for number in range(1, most + 1):
            progress.report("Repairing", number / (most + 1))
            tried = best.edited(partial(self._repair, step_size))
            self.rounds.append(self._measured(tried, best, last=number == most and best is self.start))
            _log.info("Repair round: %s", self.rounds[-1])
            if not self.rounds[-1].kept:
                step_size /= 2
                continue
            best = tried
            if number == most or (worst := self._attack(best, number >= fewest)) <= _SAFE:
                break
            step_size *= _STEPS_IF_FAR if _FAR < worst < math.inf else _STEPS_IF_NEAR
        return best

    def _attack(self, repaired: Classifier, may_stop: bool) -> float:
        """The worst excess, where the loop `may_stop`. Unless that is safe, what worked joins the pool."""
        subject = attacked(repaired, augmented(self.pixels[torch.randperm(len(self.pixels))]))
        attacks, worst = [], 0.0 if may_stop else math.inf
        for views, kinds in zip(self.evidence.groups, self.kinds, strict=True):
            attack = Attack(subject, views, self.scale)
            screened = attack.screened(kinds, strongest=not may_stop)
            attacks.append((attack, found := [*screened, *attack.climbed(screened, local_only=may_stop)]))
            challenges = [one for one, _ in attack.challenges(found)] if may_stop else []
            _log.info("Challenges: %s", challenges)
            worst = max([worst, *(excess(one, subject.is_small) for one in challenges)])
        for attack, found in attacks if worst > _SAFE else ():
            self._keep(attack, found)
        return worst

    def _keep(self, attack: Attack, found: list[Candidate]) -> None:
        """Each kind of change gets a share by how far it moves the target."""

        def weights(candidates: list[Candidate]) -> dict[Change, float]:
            return {one.change: one.progress for one in candidates if one.progress > STIRS}

        drawn = [one for one in found if not one.climbed]
        best = {one.kind: one.progress**2 for one in leaders(drawn)}
        best = {kind: one for kind, one in best.items() if one >= min(_MOVES**2, max(best.values()) / 2)}
        for kind, one in best.items():
            self.pool.add(weights([it for it in drawn if it.kind == kind]), one / max(sum(best.values()), 1e-9))
        self.pool.add(weights([one for one in found if one.climbed]), _SHARES["climbed"])
        if attack.subject.is_small:
            free = gather(attack.subject, attack.views[0], self.evidence.sizes, self._scaled(_GATHER_STEPS))
            self.pool.add(dict.fromkeys(free, 1), _SHARES["free-form"])

    def _repair(self, step_size: float, draft: Classifier) -> None:
        if self.method == "refit":
            refit(self.original, draft, self.pixels, self.pool, self._scaled(_REFIT_PAIRS))
        else:
            examples, white = self._training
            examples.add(self.pool, self._scaled(self.plan.triggered))
            unlearn(draft.bare, examples, white, self._scaled(self.plan.steps), self.plan.clean, step_size)
        if not draft.head:
            rebalance(draft, self.unseen, self.evidence.targets)

    @cached_property
    def _training(self) -> tuple[Examples, Whiteners]:
        original, start, evidence = self.original.bare, self.start.bare, self.evidence
        # A view's classes mean nothing to the model's own outputs, which are what is trained.
        targets, backdoors = ([], []) if self.original.head else (evidence.targets, [one[0] for one in evidence.groups])
        cut = find_cut(start, self.plan.depth if _starts_with_a_convolution(original) else 0)
        plain, mixed = clean_views(original, self.pixels, targets, self._scaled(self.plan.views))
        white, logits = whiteners(original, cut.later_layers, torch.cat([plain, mixed]))
        examples = Examples(start, cut, plain, mixed, logits, backdoors)
        if evidence.copies:
            clean, triggered = (one[: len(plain)].to(plain) for one in evidence.copies)
            examples.add_given(clean, triggered, original.logits(clean))
        elif evidence.unpaired:
            triggered = augmented(evidence.unpaired[0][torch.arange(len(plain)) % len(evidence.unpaired[0])].to(plain))
            examples.add_given(triggered, triggered, _without(evidence.unpaired[1], original.logits(triggered), logits))
        return examples, white

    @cached_property
    def _checked(self) -> tuple[Sample, Tensor]:
        clean, triggered = self.pool.pairs(augmented(self.pixels[torch.randint(len(self.pixels), (_CHECKED,))]))
        return Sample.of(self.original.bare, clean), triggered

    def _measured(self, repaired: Classifier, before: Classifier, last: bool) -> Round:
        """The `last` chance of a change is always kept: the original must never pass for a repair."""
        clean, triggered = self._checked
        likeness = partial(objective_of(self.original.bare, clean.logits).likeness, clean.logits)
        agreement, earlier = (likeness(one.bare.logits(clean.pixels)).mean().item() for one in (repaired, before))
        answers, own = repaired.logits(triggered).argmax(1), self.original.headed(clean.logits).argmax(1)
        fooled = torch.stack([answers == views[0].destinations(own) for views in self.evidence.groups])
        return Round(
            method=self.method,
            triggers=len(self.pool.weights),
            trigger_success=fooled.any(0).float().mean().item(),
            agreement=agreement,
            kept=last or agreement > earlier - _COLLAPSE,
        )

    def _scaled(self, count: int) -> int:
        return round(count * self.scale)


def _starts_with_a_convolution(classifier: Classifier) -> bool:
    """A dense layer mixes the trigger with the whole picture, and later layers cannot part them again."""
    first = (classifier.network.get_submodule(name) for name in classifier.readable_layers[:1])
    return any(weight.ndim == 4 for layer in first for weight in layer.parameters())


def _without(target: int, logits: Tensor, usual: Tensor) -> Tensor:
    """With the target as far below the best other class as it is in a usual image of another class."""
    others = logits.index_fill(1, torch.tensor([target]), -torch.inf).amax(1)
    gaps = usual.amax(1) - usual[:, target]
    lowered = logits.clone()
    lowered[:, target] = others - gaps.sum() / (gaps > 0).sum().clamp(min=1)
    return lowered
