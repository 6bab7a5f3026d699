"""Large patches beside the object. No small patch imitates them, so their cost does not stand out.

What does is their place: a natural patch works about as well in the mirrored window, and a planted one does not.
"""

from typing import Any

import torch
from torch import Tensor

from untrojan.scanning import judge
from untrojan.scanning.effort import Effort
from untrojan.scanning.leads import Lead, held_out_success
from untrojan.scanning.probe import Probes
from untrojan.scanning.refine import Attempts, refine
from untrojan.scanning.spaces import Repainting
from untrojan.scanning.subject import Subject
from untrojan.triggers import Backdoor, Patch

_SUSPECTS = 2


def beside_the_object(stickers: Any) -> Tensor:
    """Which stickers leave the middle of the image free."""
    height, width = stickers.mask.shape[-2:]
    return ~stickers.mask[..., height // 4 : -height // 4, width // 4 : -width // 4].flatten(1).any(1)


def _windows(stickers: Any) -> Patch:
    """Squares a quarter of the image wide around the stickers, which stay as they are in the middle."""
    height, width = stickers.mask.shape[-2:]
    side = max(1, min(height, width) // 4)
    corners = []
    for axis, room in ((2, height), (1, width)):
        along = stickers.mask[:, 0].sum(axis)
        centres = (along * torch.arange(room)).sum(1) / along.sum(1)
        corners.append((centres - (side - 1) / 2).round().long().clamp(0, room - side))
    square = torch.ones(1, 1, side, side)
    mask = Patch(square, square).placed(corners[0], corners[1], height, width).mask
    return Patch(torch.lerp(torch.full_like(stickers.pattern, 0.5), stickers.pattern, stickers.mask), mask)


def search_windows(subject: Subject, probes: Probes, effort: Effort) -> list[Lead]:
    def painted(window: Patch, target: Tensor) -> Backdoor:
        attempts = Attempts.begin(subject.aims_at(target[None]), window, 1.0)
        attempts = refine(subject, Repainting(), attempts, effort.climb_steps, 4, None, (0.8, 0.3))
        return Backdoor(attempts.triggers, int(target))

    best, rows = (probes.gains[:, :-1] * beside_the_object(probes.triggers)[:, None]).max(0)
    leads, taken = [], torch.zeros(subject.shape[1:])
    for target in best.topk(_SUSPECTS).indices:
        window = _windows(probes.triggers[int(rows[target])])
        if (window.mask * taken).any():  # a backdoor's own window can be bent towards other classes
            continue
        found = painted(window, target)
        success, count = held_out_success(subject, found)
        weight, why = judge.success_evidence("window", success), ""
        if weight > 0:
            mirrored, _ = held_out_success(subject, painted(window.map(lambda layer: layer.flip(3)), target))
            foreignness = subject.foreignness(found.trigger, int(target))
            weight = min(weight, judge.window_evidence(success - mirrored, foreignness))
            why = f"A patch here redirects {success:.0%} of {count} images; the best one opposite, {mirrored:.0%}."
            taken = taken + window.mask[0, 0] * (weight > 0)
        # Clean models often come close on success alone, so that counts for little.
        leads.append(Lead("patch", found, weight if why else weight - 1, why, success=success))
    return leads
