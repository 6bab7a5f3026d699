"""A scan recovers a trigger that only just works. Its direction is too short to steer with."""

import torch
from torch import Tensor

from untrojan.core.seeding import seeded
from untrojan.inversion.families import PATCHES, PATTERNS
from untrojan.inversion.optimiser import Attempts, refine
from untrojan.inversion.subject import Sample, Subject
from untrojan.models.classifier import Classifier
from untrojan.triggers import Additive, Backdoor, Patch

_GROWTH = 2.0
_IMAGES, _STEPS = 64, 16


def emphasised(classifier: Classifier, pixels: Tensor, backdoor: Backdoor, seed: int) -> Backdoor:
    """The same patch or pattern, grown and refined."""
    family = {Patch: PATCHES, Additive: PATTERNS}.get(type(backdoor.trigger))
    if family is None:
        return backdoor
    with seeded(seed, classifier.device):
        sample, trigger = Sample.of(classifier, pixels[:_IMAGES]), backdoor.trigger.to(classifier.device)
        aims = backdoor.destinations(torch.arange(classifier.classes))[None]
        start = Attempts.begin(aims, trigger, _GROWTH * family.space.size(trigger))
        grown = refine(Subject(classifier, sample, sample), family.space, start, _STEPS, 4, None, (0.6, 0.2))
    return Backdoor(grown.triggers, backdoor.target, backdoor.routes)
