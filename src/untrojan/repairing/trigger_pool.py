"""Many triggers for each finding. Removing only the smallest would leave the planted one alive."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from untrojan.inversion import draws
from untrojan.inversion.families import PATCHES, PATTERNS, Family
from untrojan.inversion.optimiser import Attempts, refine
from untrojan.inversion.screening import screen
from untrojan.inversion.spaces import FilterSpace, Repainting, Space, WarpSpace
from untrojan.inversion.subject import Subject
from untrojan.results.scan import ScanResult
from untrojan.triggers import Backdoor, Filter, Patch, Trigger, Warp


@dataclass
class TriggerPool:
    """Triggers to train against, and the user's own triggered copies of the images, if any."""

    triggers: list[Trigger] = field(default_factory=list)
    copies: tuple[Tensor, Tensor] | None = None

    def pairs(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Clean and triggered images: each with some trigger, at some strength, often moved."""
        clean, triggered = pixels.clone(), pixels.clone()
        choices = len(self.triggers) * (2 if self.copies else 1) or 1
        # Drawn on the CPU, so that no step of a repair waits for a GPU.
        which, counts = torch.randint(choices, (len(pixels),), device="cpu").unique(return_counts=True)
        for index, rows in zip(which.tolist(), torch.randperm(len(pixels)).split(counts.tolist()), strict=True):
            if index < len(self.triggers):
                triggered[rows] = _varied(self.triggers[index], len(rows))(pixels[rows])
            elif self.copies:
                drawn = torch.randint(len(self.copies[0]), (len(rows),))
                clean[rows], triggered[rows] = self.copies[0][drawn], self.copies[1][drawn]
        return clean, triggered


def _varied(trigger: Trigger, count: int) -> Trigger:
    many = trigger.each(count) if trigger.strength_field else trigger
    if type(many) is Patch and torch.rand((), device="cpu") < 0.3:
        offset = [int(torch.randint(side, (), device="cpu")) for side in many.mask.shape[-2:]]
        many = many.map(lambda tensor: tensor.roll(offset, (2, 3)))
    return many.scaled((torch.rand(count) * 1.3 - 0.3).exp())


def reach(scan: ScanResult, family: Family) -> float:
    """The largest size to search at: beyond it, triggers for the other classes exist too, and are natural."""
    planted = {finding.target for finding in scan.findings}
    sizes = next((search.costs for search in scan.searches if search.family == family.name and search.costs), {})
    rivals = sorted(size for index, size in sizes.items() if index not in planted)
    return min(0.75 * rivals[len(rivals) // 2] / family.scale, family.bounds[1] / 2) if rivals else family.start


def gather(subject: Subject, backdoor: Backdoor, sizes: tuple[float, float], steps: int) -> list[Trigger]:
    """Fresh triggers: patches from stickers and from nothing, patterns, and the finding's own kind."""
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


def augmented(pixels: Tensor) -> Tensor:
    """Shifted, mirrored and relit, so that a few hundred images pin down the model's behaviour on many."""
    count, _, height, width = pixels.shape
    # Whole pixels only: resampling would blur, and a warp backdoor fires on blur.
    rows, columns = (
        (torch.arange(side) + torch.randint(-(side // 10), side // 10 + 1, (count, 1))).clamp(0, side - 1)
        for side in (height, width)
    )
    columns = columns.where(torch.rand(count, 1) < 0.7, columns.flip(1))
    moved = pixels[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
    return (moved * (0.8 + 0.4 * torch.rand(count, 1, 1, 1))).clamp(0, 1)
