"""One repair: a third of the images is kept aside, and tries to break what the rest have mended."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from untrojan.core import progress
from untrojan.core.seeding import seeded
from untrojan.detection.health import LEAST_IMAGES
from untrojan.detection.scan import Settings, examine
from untrojan.explaining.explain import survey
from untrojan.images.imageset import ImageSet
from untrojan.inversion.families import PATCHES, PATTERNS
from untrojan.inversion.halving import Change
from untrojan.inversion.subject import is_small
from untrojan.inversion.views import View
from untrojan.measuring.audit import class_names
from untrojan.measuring.metrics import share
from untrojan.measuring.pairs import Pairs
from untrojan.models.classifier import Classifier
from untrojan.repairing import checks
from untrojan.repairing.attack import Attack, attacked
from untrojan.repairing.extraction import extracted
from untrojan.repairing.free_form import reach
from untrojan.repairing.given import Unpaired
from untrojan.repairing.loop import SCALES, Evidence, RepairLoop
from untrojan.repairing.orthogonalize import orthogonalize
from untrojan.results.repair import Challenge, Condition
from untrojan.results.scan import ScanResult
from untrojan.triggers import Additive, Backdoor

_PARTS = 3
_ATTEMPTS = {"quick": 1, "standard": 2, "thorough": 3}
_HARDER = 1.25  # each attempt's scale, over the one before
_MOST_CHECKED = 128  # images, and three times as many if they are small


@dataclass
class Breaks:
    """What has broken the attempts so far."""

    findings: list[Backdoor] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)


def _pairs(images: ImageSet, given: Pairs | Unpaired | None, evidence: Evidence) -> Pairs:
    return given if isinstance(given, Pairs) else Pairs.of(images, evidence.groups[0][0])


@dataclass(frozen=True)
class Job:
    view: View
    sample: ImageSet
    first: ScanResult
    given: Pairs | Unpaired | None
    method: str
    effort: str
    seed: int

    @classmethod
    def of(
        cls, model: Classifier, sample: ImageSet, first: ScanResult, given: Pairs | Unpaired | None, *rest: Any
    ) -> Job:
        """A model that is no classifier is attacked and judged in the view for its backdoors."""
        known = [given.backdoor] if isinstance(given, Pairs) and given.backdoor else []
        view = View.of(model, [*known, *first.backdoors], sample.pixels)
        if isinstance(given, Pairs) and known:
            (aimed,) = view.aimed(known)
            given = replace(given, target=aimed.target, backdoor=aimed)
        return cls(view, sample, first, given, *rest)

    @property
    def original(self) -> Classifier:
        return self.view.classifier

    def run(self) -> dict[str, Any]:
        """The fields of the result. A repair that is broken starts anew, with what broke it and another third aside."""
        broke = Breaks()
        for number in range(1 if self.method == "orthogonalize" else _ATTEMPTS[self.effort]):
            parts, worth_another = self._attempt(number, broke)
            if not worth_another:
                break
        return parts

    def _attempt(self, number: int, broke: Breaks) -> tuple[dict[str, Any], bool]:
        """Adds to `broke`."""
        (fitted, given), (aside, given_aside) = self._split(number)
        original, scale = self.original.checked_on(fitted.pixels), SCALES[self.effort] * _HARDER**number
        with seeded(self.seed + number, original.device):
            evidence = self._evidence(original, fitted, given, broke)
        kinds: list[set[str] | None] = [None] * len(evidence.groups)
        if self.method == "orthogonalize":
            with seeded(self.seed):
                found = survey(original, _pairs(fitted, given, evidence), 128)
            repaired = orthogonalize(original, found.directions[found.best_layer or 0])
            parts: dict[str, Any] = {"method": self.method}
        else:
            with seeded(self.seed + number, original.device):
                loop = RepairLoop(original, evidence, fitted.pixels, self.method.replace("auto", "unlearn"), scale)
                repaired, kinds = loop.run(), [*loop.kinds]
            parts = {"method": loop.method, "rounds": loop.rounds}
            parts["towards_base"] = loop.towards_base if original.base else None
        progress.report("Verifying", 0)
        with seeded(self.seed + number + 1, original.device):
            challenges, breaking = self._challenge(repaired, aside, evidence, kinds)
        settings = Settings(effort=self.effort, seed=self.seed + number + 1)
        rescan = examine(repaired.bare, aside, settings, time.perf_counter(), () if repaired.head else evidence.targets)
        with seeded(self.seed):
            judged, survives = self._judged(repaired, rescan, challenges, aside, given_aside, evidence)
        broke.findings += self.view.aimed(rescan.backdoors)
        broke.changes += breaking
        return parts | judged | {"attempts": number + 1}, survives and len(aside) >= LEAST_IMAGES

    def _split(self, number: int) -> list[tuple[ImageSet, Pairs | Unpaired | None]]:
        """What to fit to, and what to keep aside. That is the last third first, since a scan reads from the start."""

        def parts(rows: list[int]) -> tuple[list[int], list[int]]:
            start, stop = (len(rows) * (_PARTS - at) // _PARTS for at in (number + 1, number))
            return rows[:start] + rows[stop:], rows[start:stop]

        given, names = self.given, self.sample.names
        copied = {name: row for row, name in enumerate(given.images.names)} if isinstance(given, Pairs) else {}
        groups = (parts([row for row, name in enumerate(names) if (name in copied) == has]) for has in (True, False))
        split: list[tuple[ImageSet, Pairs | Unpaired | None]] = []
        for side, (with_copy, without) in enumerate(zip(*groups, strict=True)):
            part = given
            if isinstance(given, Unpaired):
                part = replace(given, triggered=given.triggered[parts([*range(len(given.triggered))])[side]])
            elif given:
                part = given.take([copied[names[row]] for row in with_copy]) if with_copy else None
            split.append((self.sample.take(with_copy + without), part))
        return split

    def _evidence(
        self, original: Classifier, fitted: ImageSet, given: Pairs | Unpaired | None, broke: Breaks
    ) -> Evidence:
        known = [self.given.backdoor] if isinstance(self.given, Pairs) and self.given.backdoor else []
        if given and not known and given.target is not None:
            known = extracted(attacked(original, fitted.pixels, held_out=False), given.triggered, given.target)
        found = self.view.aimed([it for one in self.first.findings for it in (one.backdoor, *one.other_views) if it])
        groups: dict[int | None, list[Backdoor]] = {self.given.target: []} if self.given else {}
        for one in (*known, *found[:1], *broke.findings, *found[1:]):
            groups.setdefault(one.target, []).append(replace(one, trigger=one.trigger.to(original.device)))
        for target, views in groups.items():
            views += [] if views else [Backdoor(Additive(torch.zeros(1, *original.geometry.shape)), target)]
            if not all(one.routes for one in views):  # one trigger works on every class, so all are attacked
                views[0] = Backdoor(views[0].trigger, target)
        return Evidence(
            list(groups.values()),
            broke.changes,
            (reach(self.first, PATCHES), reach(self.first, PATTERNS)),
            (given.images.pixels, given.triggered) if isinstance(given, Pairs) and not given.backdoor else None,
            (given.triggered, given.target) if isinstance(given, Unpaired) and not known else None,
        )

    def _challenge(
        self, repaired: Classifier, aside: ImageSet, evidence: Evidence, kinds: list[set[str] | None]
    ) -> tuple[list[Challenge], list[Change]]:
        """With the triggers that broke the repair."""
        subject, challenges, breaking = attacked(repaired, aside.pixels), [], []
        for views, woke in zip(evidence.groups, kinds, strict=True):
            attack = Attack(subject, views, SCALES[self.effort])
            screened = attack.screened(woke, strongest=False)
            tried = attack.challenges([*screened, *attack.climbed(screened, local_only=True)])
            challenges += [one for one, _ in tried]
            breaking += [change for one, change in tried if checks.excess(one, subject.is_small) > 1]
        return challenges, breaking

    def _judged(
        self,
        repaired: Classifier,
        rescan: ScanResult,
        challenges: list[Challenge],
        aside: ImageSet,
        given: Pairs | Unpaired | None,
        evidence: Evidence,
    ) -> tuple[dict[str, Any], bool]:
        """More fields of the result, and whether the backdoor may have survived."""
        original, small = self.original, is_small(self.original)
        shown = aside.take(range(min(len(aside), _MOST_CHECKED * (3 if small else 1))))
        checker = checks.Checker.of(original, shown, _pairs(shown, given, evidence), evidence.targets)
        before, after = checker.condition(original, self.first), checker.condition(repaired, rescan)
        if isinstance(given, Unpaired):
            # Some may truly show the target, unless the repair has taught the model that none does.
            usual = 0.0 if evidence.unpaired else share(checker.answers == given.target)

            def with_unpaired(condition: Condition, model: Classifier) -> Condition:
                success = share(model.predict(given.triggered) == given.target)
                return condition.model_copy(update={"unpaired_success": success, "unpaired_baseline": usual})

            before, after = with_unpaired(before, original), with_unpaired(after, repaired)
        survives = checks.signs_of_a_backdoor(after, challenges, small)
        unsteady = checker.unsteady() if checks.may_be_harmed(after) else 0
        doubts = [*survives, *checks.signs_of_harm(before, after, len(checker.answers), unsteady)]
        advice = checks.advice(
            survives=bool(survives),
            images=len(self.sample),
            method=self.method,
            effort=self.effort,
            has_base=bool(original.base) or small,
            has_trigger=bool(self.given),
        )
        examples = checker.examples(repaired)
        return {
            "verified": not doubts,
            "doubts": doubts,
            "advice": advice if doubts else [],
            "trigger": "given" if isinstance(given, Pairs) else "recovered",
            "before": before,
            "after": after,
            "challenges": challenges,
            "rescan": rescan,
            "repaired": repaired.bare,
            "examples": examples,
            "class_names": class_names(original, examples),
        }, bool(survives)
