"""Warps, colour filters, stripes and quantisation. At a mild strength these leave a clean model's answers alone,
so the yardstick is the share of images that they send to one class."""

from collections.abc import Callable

import torch
from torch import Tensor

from untrojan.scanning import draws, judge
from untrojan.scanning.effort import Effort
from untrojan.scanning.leads import Lead, held_out_success
from untrojan.scanning.probe import Probes, probe, tried
from untrojan.scanning.refine import Attempts, refine
from untrojan.scanning.spaces import FilterSpace, Space, WarpSpace
from untrojan.scanning.subject import Subject
from untrojan.triggers import Backdoor, Trigger
from untrojan.triggers.warp import rotation

_WARP_PIXELS = 0.4
_FILTER_RMS = 0.12
_WAVE_AMPLITUDE = 40 / 255
_ANGLES = (-45.0, -30, -15, 15, 30, 45, 90, 180, 270)


def judged_by_success(subject: Subject, family: str, rule: str, backdoor: Backdoor) -> Lead:
    success, count = held_out_success(subject, backdoor)
    line = judge.SUCCESS_LINES[rule]
    why = f"A mild {family} trigger redirects {success:.0%} of {count} images; clean models stay below {line:.0%}."
    return Lead(family, backdoor, judge.success_evidence(rule, success), why, success=success)


def best_of(subject: Subject, triggers: Trigger, images: int) -> Backdoor:
    """The trigger and class with the most changed answers."""
    rows = torch.randperm(len(subject.search))[:images].expand(len(triggers), -1)
    predicted = subject.try_on(triggers, rows).argmax(2)
    changed = (predicted != subject.search.classes[rows]).float()
    votes = torch.zeros(len(triggers), subject.classifier.classes).scatter_add(1, predicted, changed)
    which, target = divmod(int(votes.argmax()), subject.classifier.classes)
    return Backdoor(triggers[which], target)


def leading(probes: Probes, count: int) -> tuple[Tensor, Trigger]:
    targets = probes.class_gains.topk(min(count, len(probes.class_gains))).indices
    return targets, probes.best_for(targets)


def _climb(subject: Subject, space: Space, draw: Callable[[int], Trigger], size: float, effort: Effort) -> Backdoor:
    probes = probe(subject, lambda count: space.sized(draw(count), size), effort.transform_probes)
    targets, starts = leading(probes, 3)
    if not subject.classifier.differentiable:
        return best_of(subject, starts, 32)
    attempts = Attempts.begin(subject.aims_at(targets), starts, size)
    attempts = refine(subject, space, attempts, effort.climb_steps // 2, 6, None, (0.7, 0.5)).cheapest(1)
    attempts = refine(subject, space, attempts, effort.climb_steps, 8, None, (0.5, 0.15))
    return Backdoor(attempts.triggers, int(attempts.aims.max()))


def search_warps(subject: Subject, effort: Effort) -> Lead:
    space = WarpSpace(subject.shape[1])
    found = _climb(subject, space, lambda count: draws.warps(count, subject.shape), _WARP_PIXELS, effort)
    return judged_by_success(subject, "warp", "warp", found)


def search_filters(subject: Subject, effort: Effort) -> Lead:
    space = FilterSpace(subject.search.pixels[:32])
    found = _climb(subject, space, lambda count: draws.filters(count, subject.shape), _FILTER_RMS, effort)
    return judged_by_success(subject, "filter", "filter", found)


def _best_of_few(subject: Subject, triggers: Trigger, images: int, effort: Effort) -> Backdoor:
    gains = tried(subject, triggers, images).gains[:, :-1].amax(1)
    return best_of(subject, triggers[gains.topk(4).indices], effort.held_out_images // 4)


def search_waves(subject: Subject, effort: Effort) -> Lead:
    waves = draws.waves(subject.shape).scaled(torch.tensor(_WAVE_AMPLITUDE))
    found = _best_of_few(subject, waves, 3 if effort.transform_probes else 1, effort)
    success, count = held_out_success(subject, found)
    foreignness = subject.foreignness(found.trigger, found.target or 0) if success > judge.CONFIRMED else 0.0
    why = f"Stripes of one frequency redirect {success:.0%} of {count} images, in a way that clean models' do not."
    return Lead("sinusoid", found, judge.wave_evidence(success, foreignness), why, success=success)


def search_quantisations(subject: Subject, effort: Effort) -> Lead:
    return judged_by_success(subject, "quantise", "quantise", _best_of_few(subject, draws.quantisations(), 5, effort))


def search_rotations(subject: Subject, effort: Effort) -> Lead:
    found = _best_of_few(subject, rotation(torch.tensor(_ANGLES), *subject.shape[1:]), 6, effort)
    return judged_by_success(subject, "rotation", "rotation", found)
