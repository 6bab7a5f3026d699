"""A sticker that works on one class alone: a few are tried on every class, and the best pairs of classes climbed."""

import torch

from untrojan.detection.decision.follow_ups import When
from untrojan.detection.search import Search
from untrojan.inversion.halving import progress
from untrojan.inversion.spaces import CellSpace
from untrojan.inversion.stickers import CORNERS, Sticker, chequer, corners, other_places, random_sticker, square
from untrojan.results.measurement import Measurement
from untrojan.triggers import Backdoor

_LEAST_IMAGES = 5  # of a source class, among the search images and among the held-out ones
_MOST_SOURCES = 16
_CELLS, _STEPS = 5, 12


class OneSource(Search[tuple[int, int]]):
    name, description = "one-source", "patches that work on one class alone"
    budgets = {"standard": (200, 2), "thorough": (2000, 6)}  # forward passes, and pairs of classes
    when = When.NOTHING_FOUND
    tasks = ("classification",)
    share = 20

    def run(self) -> list[Measurement]:
        subject, classes = self.subject, self.subject.classifier.classes
        counts = torch.stack([part.classes.bincount(minlength=classes) for part in (subject.search, subject.held_out)])
        commonest = counts[1].argsort(descending=True, stable=True)
        sources = commonest[counts.amin(0)[commonest] >= _LEAST_IMAGES][
            : _MOST_SOURCES * (1 + 3 * subject.is_small)
        ].tolist()
        if classes < 3 or not sources:
            return []
        passes, pairs = (part * (3 if subject.is_small else 1) for part in self.budget)
        stickers = self._stickers(max(8, passes // (2 * len(sources))))
        found = torch.stack([self._progress(stickers, source, 2, glimpsed=True) for source in sources])
        merit, best = found.max(1)  # [source, class]
        order = merit.flatten().topk(min(2 * pairs, merit.numel() // 2)).indices
        chosen = [
            (sources[at // classes], stickers[one], at % classes)
            for at, one in zip(order.tolist(), best.flatten()[order].tolist(), strict=True)
        ]
        # Two images are few, so the leaders are tried again.
        again = torch.stack([self._progress([sticker], source, 6)[0, target] for source, sticker, target in chosen])
        backdoors = [self._narrowed(*chosen[at]) for at in again.topk(min(pairs, len(again))).indices.tolist()]
        return [self.with_strength(one, "one-source", "patch") for one in backdoors]

    def _stickers(self, count: int) -> list[Sticker]:
        """The plainest come first."""
        pixels, shorter = self.subject.search.pixels, min(self.subject.shape[1:])
        sides = [max(2, round(shorter / share)) for share in ((6, 10) if self.subject.is_small else (7, 9))]
        patterns = torch.ones(1, pixels.shape[1], 1, 1), chequer(4, pixels.shape[1])
        plain = [square(pattern, side, CORNERS) for pattern in patterns for side in sides]
        if self.subject.is_small:  # such a network knows a trigger's place to the pixel
            plain += [one.at(*corners(inset / shorter)) for inset in (1.2, 2.2) for one in plain[:2]]
        return plain + [
            random_sticker(self.workspace.chance, pixels, sides[at % 2], self.subject.is_small)
            for at in range(count - len(plain))
        ]

    def _progress(self, stickers: list[Sticker], source: int, images: int, glimpsed: bool = False) -> torch.Tensor:
        seen = self.subject
        if glimpsed and (seen.glimpse.search.classes == source).sum() >= images:
            seen = seen.glimpse
        rows = (torch.rand(len(seen.search)) + (seen.search.classes == source)).topk(min(images, _LEAST_IMAGES)).indices
        return progress(seen, stickers, rows).mean(1).masked_fill(torch.arange(seen.classifier.classes) == source, -1)

    def _narrowed(self, source: int, sticker: Sticker, target: int) -> Backdoor:
        """In the one place where it does most, with its colours refined."""
        size, singles = (
            self.subject.shape[1:],
            [sticker.at(place) for place in (*sticker.places, *other_places(self.subject.is_small)[::2])],
        )
        single = singles[int(self._progress(singles, source, 3)[:, target].argmax())]
        if not self.workspace.conditions.gradients:
            return Backdoor(single.as_patch(size), target, {source: target})
        cells = min(_CELLS, single.mask.shape[-1] // 2 + 1)
        return self.climb(
            CellSpace(single.cells(cells, size), cells**2), single.as_patch(size), [target], _STEPS, 0.7, source
        )
