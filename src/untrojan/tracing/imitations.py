"""Clean images with a known trigger on them, and with its neighbours: a recovered trigger is seldom the planted one."""

import torch
from torch import Tensor

from untrojan.models.classifier import Classifier
from untrojan.repairing.attack import Attack, attacked
from untrojan.repairing.trigger_pool import TriggerPool
from untrojan.tracing.profiles import Profiler, Profiles
from untrojan.triggers import Backdoor

IMAGES = 96
_WAKES = 0.6  # progress


def imitations(classifier: Classifier, profiler: Profiler, clean: Tensor, backdoor: Backdoor) -> tuple[Profiles, float]:
    """The profiles of those on which it works, and the success of the trigger itself."""
    clean, trigger = clean.to(classifier.device), backdoor.trigger.to(classifier.device)
    subject, pool = attacked(classifier, clean, held_out=False), TriggerPool()
    near = Attack(subject, [Backdoor(trigger, backdoor.target, backdoor.routes)], 0.5).screened((), strongest=False)
    pool.add({trigger: 1} | {one.change: one.progress for one in near if one.progress > _WAKES}, 1)
    sent = backdoor.destinations(classifier.logits(clean).argmax(1))
    if not len(meant := (sent >= 0).nonzero()[:, 0]):
        return profiler.profiles(classifier, clean[:1])[:0], 0.0
    rows, half = meant[torch.arange(IMAGES) % len(meant)], IMAGES // 2
    found = profiler.profiles(classifier, torch.cat([trigger(clean[rows[:half]]), pool.applied(clean[rows[half:]])]))
    works = found.classes == sent[rows]
    return found[works], works[:half].float().mean().item()
