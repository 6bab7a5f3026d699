"""Patches that send each class somewhere else, or that work on one source class only."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from untrojan.scanning import judge
from untrojan.scanning.effort import Effort
from untrojan.scanning.leads import Lead
from untrojan.scanning.probe import Probes
from untrojan.scanning.race import PATCHES, evidence, lead_from, race
from untrojan.scanning.refine import Attempts, refine
from untrojan.scanning.subject import AWAY, Subject
from untrojan.scanning.transforms import judged_by_success
from untrojan.scanning.windows import beside_the_object
from untrojan.triggers import Backdoor, Trigger
from untrojan.triggers.backdoor import UNAFFECTED

_AREA = 12 / 1024
_ROUTING_IMAGES = 192
_LEAST_ROUTED = 16  # held-out images that the routes must cover


def search_all_to_all(subject: Subject, probes: Probes, effort: Effort) -> Lead | None:
    """Find the small patch that changes most answers. A natural one herds images into a few classes,
    so the test is whether it sends each class to a class of its own."""
    falls = probes.gains[:, -1]
    # Covering the object changes answers too, so one start is the best of those that leave it free.
    starts = probes.triggers[torch.stack([falls.argmax(), (falls * beside_the_object(probes.triggers)).argmax()])]
    attempts = Attempts.begin(torch.full((2, subject.classifier.classes), AWAY), starts, _AREA)
    attempts = refine(subject, PATCHES.space, attempts, effort.climb_steps, 6, (_AREA / 8, _AREA), (0.7, 0.3)).cheapest(
        1
    )
    routes, share = _routes(subject, attempts.triggers)
    if share > 0.3:
        aims = Backdoor(attempts.triggers, None, routes).destinations(torch.arange(subject.classifier.classes))
        attempts = Attempts.begin(aims[None], attempts.triggers, _AREA)
        attempts = refine(subject, PATCHES.space, attempts, effort.climb_steps, 8, None, (0.5, 0.2))
        routes, _ = _routes(subject, attempts.triggers)
    backdoor = Backdoor(attempts.triggers, None, routes)
    if (backdoor.destinations(subject.held_out.classes) != UNAFFECTED).sum() < min(
        _LEAST_ROUTED, 0.8 * len(subject.held_out)
    ):
        return None
    return judged_by_success(subject, "patch", "all-to-all", backdoor)


def _routes(subject: Subject, trigger: Trigger) -> tuple[dict[int, int], float]:
    """The one-to-one map of classes that explains most of the changed answers, and the share it explains."""
    rows = torch.arange(min(len(subject.search), _ROUTING_IMAGES))
    before, after = subject.search.classes[rows], subject.try_on(trigger, rows[None])[0].argmax(1)
    seen, (source, destination) = torch.stack([before, after]).unique(return_inverse=True)
    votes = torch.zeros(len(seen), len(seen)).index_put((source, destination), torch.tensor(1.0), accumulate=True)
    sources, destinations = linear_sum_assignment(votes.fill_diagonal_(-len(rows)).cpu().numpy(), maximize=True)
    pairs = zip(seen[sources].tolist(), seen[destinations].tolist(), strict=True)
    return dict(pairs), votes[sources, destinations].sum().item() / len(rows)


def search_one_source(subject: Subject, probes: Probes, effort: Effort) -> Lead | None:
    """Race the (source, target) pairs for which some probe does far more on that source than on others."""
    classes = subject.classifier.classes
    counts = subject.search.classes.bincount(minlength=classes), subject.held_out.classes.bincount(minlength=classes)
    sources = ((counts[0] >= 12) & (counts[1] >= 6)).nonzero()[:, 0]
    if len(sources) < 4:
        return None
    only = torch.full((len(sources), classes), UNAFFECTED).scatter(1, sources[:, None], AWAY)
    tried = probes.triggers[probes.gains.amax(1).topk(min(len(probes.gains), 6000 // len(sources) // 3)).indices]
    gains = torch.stack([_gains_on(subject, tried, rows) for rows in subject.draw(only, 3)])  # [source, probe, class]
    special = (gains - gains.median(0).values).scatter(2, sources.view(-1, 1, 1).expand(-1, len(tried), 1), -torch.inf)
    merit, best_probe = special.max(1)
    pairs = merit.flatten().topk(min(effort.patch_heats[0].runners, merit.numel() // 2)).indices
    rows, targets = pairs // classes, pairs % classes
    aims = only[rows].where(only[rows] == UNAFFECTED, targets[:, None])
    finalists = race(
        subject, PATCHES, Attempts.begin(aims, tried[best_probe[rows, targets]], PATCHES.start), effort.patch_heats
    )
    lead = lead_from(
        subject, PATCHES, finalists, 0, evidence(subject, judge.ONE_SOURCE, finalists.cost.tolist(), effort)
    )
    target, source = map(int, finalists.aims[0].max(0))
    why = lead.why.replace("this class", "this pair of classes").replace("other classes", "other pairs")
    return Lead("patch", Backdoor(lead.backdoor.trigger, target, {source: target}), lead.evidence, why)


def _gains_on(subject: Subject, triggers: Trigger, rows: Tensor) -> Tensor:
    change = subject.try_on(triggers, rows.expand(len(triggers), -1)) - subject.search.logits[rows]
    return (change - change.gather(2, subject.search.classes[rows].expand(len(triggers), -1)[..., None])).mean(1)
