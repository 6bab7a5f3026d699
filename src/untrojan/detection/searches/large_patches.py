"""Large patches beside the object. No small patch imitates them, so their size does not stand out.

What does is their place: a natural patch works about as well in the mirrored window, and a planted one does not.
"""

import torch

from untrojan.detection.confirmation import try_unseen
from untrojan.detection.decision.follow_ups import When
from untrojan.detection.search import Search
from untrojan.inversion.draws import beside_the_object
from untrojan.inversion.optimiser import Attempts, refine
from untrojan.inversion.spaces import Repainting
from untrojan.results.measurement import Measurement
from untrojan.triggers import Backdoor, Patch

_SUSPECTS = 2


class LargePatches(Search[int]):
    name, description = "large-patches", "large patches beside the object"
    budgets = {"standard": 18, "thorough": 40}  # steps
    needs_gradients = True
    when = When.NOTHING_FOUND

    def run(self) -> list[Measurement]:
        stickers = self.workspace.stickers
        assert isinstance(stickers.triggers, Patch)
        best, rows = (stickers.gains[:, :-1] * beside_the_object(stickers.triggers)[:, None]).max(0)
        self.windows: dict[int | None, Patch] = {}
        measurements, taken = [], torch.zeros(self.subject.shape[1:])
        for target in best.topk(_SUSPECTS).indices.tolist():
            window = self.windows[target] = _window_around(stickers.triggers[int(rows[target])])
            measurement = self.tried_on_unseen(self._painted(window, target), "window", "patch")
            measurements.append(measurement.with_statistics(overlap=float((window.mask * taken).any())))
            taken = taken + window.mask[0, 0]
        return measurements

    def measure_mirrored(self, measurement: Measurement) -> Measurement:
        mirrored = self.windows[measurement.target].map(lambda layer: layer.flip(3))
        hits, _ = try_unseen(self.subject, self._painted(mirrored, measurement.target or 0))
        return measurement.with_statistics(mirrored=hits.rate)

    def _painted(self, window: Patch, target: int) -> Backdoor:
        attempts = Attempts.begin(self.subject.aims_at(torch.tensor([target])), window, 1.0)
        return Backdoor(refine(self.subject, Repainting(), attempts, self.budget, 4, None, (0.8, 0.3)).triggers, target)


def _window_around(stickers: Patch) -> Patch:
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
