"""Free-form triggers for a small model, as large as can be without being natural."""

import torch
from torch import Tensor

from untrojan.inversion import draws
from untrojan.inversion.families import PATCHES, PATTERNS, SMOOTH_PATTERNS, Family
from untrojan.inversion.optimiser import Attempts, refine
from untrojan.inversion.screening import screen
from untrojan.inversion.spaces import FilterSpace, Repainting, Space, WarpSpace
from untrojan.inversion.subject import Subject
from untrojan.results.scan import ScanResult
from untrojan.triggers import Backdoor, Filter, Patch, Trigger, Warp

_SMOOTH_SIZES, _OPACITY = (0.03, 0.05), 0.1


def reach(scan: ScanResult, family: Family) -> float:
    """The largest size to search at: beyond it, triggers for the other classes exist too, and are natural."""
    planted = {finding.target for finding in scan.findings}
    sizes = next((search.costs for search in scan.searches if search.family == family.name and search.costs), {})
    rivals = sorted(size for index, size in sizes.items() if index not in planted)
    return min(0.75 * rivals[len(rivals) // 2] / family.scale, family.bounds[1] / 2) if rivals else family.start


def gather(subject: Subject, backdoor: Backdoor, sizes: tuple[float, float], steps: int) -> list[Trigger]:
    """Fresh triggers: patches from stickers and from nothing, patterns, blends, and the finding's own kind."""
    aim = backdoor.destinations(torch.arange(subject.classifier.classes))[None]
    column = -1 if backdoor.target is None else backdoor.target
    stickers = screen(subject, lambda count: draws.stickers(count, subject.shape), 30 * steps)
    like = subject.search.pixels[:2]
    plans: list[tuple[Space, Trigger, Tensor]] = [
        (
            PATCHES.space,
            Patch.stack([stickers.triggers[stickers.gains[:, column].topk(2).indices], PATCHES.blank(like[:1])]),  # type: ignore[list-item]
            sizes[0] * torch.tensor([1.0, 0.5, 1.0]),
        ),
        (PATTERNS.space, PATTERNS.blank(like), sizes[1] * torch.tensor([1.0, 0.6])),
        # Whatever was recovered: a few pixels can wake the backdoor of a blended picture.
        (SMOOTH_PATTERNS.space, SMOOTH_PATTERNS.blank(like), torch.tensor(_SMOOTH_SIZES)),
        (Repainting(), Patch(torch.rand_like(like), torch.full_like(like[:, :1], _OPACITY)), torch.ones(2)),
    ]
    own = backdoor.trigger.to(subject.classifier.device)
    if isinstance(own, Warp | Filter):
        kind = WarpSpace(subject.shape[1]) if isinstance(own, Warp) else FilterSpace(subject.search.pixels[:32])
        plans.append((kind, own.each(2), kind.size(own) * torch.tensor([1.0, 0.7])))
    elif type(own) is Patch and PATCHES.space.size(own) > 2 * sizes[0]:  # a large patch has many paintings
        plans.append((Repainting(), Patch(torch.rand_like(like.repeat(2, 1, 1, 1)), own.each(4).mask), torch.ones(4)))
    found = []
    for space, starts, radii in plans:
        attempts = refine(subject, space, Attempts.begin(aim.expand(len(radii), -1), starts, radii), steps, 5, None)
        found += [attempts.triggers[row] for row in range(len(radii))]
    return found
