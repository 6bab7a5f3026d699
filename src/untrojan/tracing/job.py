"""From the stored profiles to a verdict, with a score for every suspect."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.images.catalogue import Catalogue
from untrojan.images.imageset import ImageSet, decoded
from untrojan.images.labels import UNLABELLED, match_labels
from untrojan.images.piles import Pile
from untrojan.models.classifier import Classifier
from untrojan.results.trace import THRESHOLD, Shown, Suspects, TraceFinding
from untrojan.tracing.carrying import CARRIERS
from untrojan.tracing.detector import Detector
from untrojan.tracing.imitations import IMAGES, imitations
from untrojan.tracing.inquiry import Confirmed, Inquiry
from untrojan.tracing.profiles import Profiler, Profiles
from untrojan.tracing.selection import working_rows
from untrojan.tracing.store import UNREADABLE, Store
from untrojan.triggers import Backdoor

_LEAST_IMAGES = 40
_SHOWN, _KEPT = 12, 192  # flagged images of each finding in the report; and of the first, for a repair
_WORKS = 0.5
_BINS = 40


@dataclass(frozen=True)
class Job:
    classifier: Classifier
    profiler: Profiler
    pile: Pile
    store: Store
    trusted: ImageSet | None
    sample: ImageSet  # to put a known trigger on
    backdoor: Backdoor | None

    def run(self) -> dict[str, Any]:
        with torch.device("cpu"):
            predicted = torch.cat([torch.empty(0, dtype=torch.long), *(shard.classes for shard in self.store)])
            if not (predicted != UNREADABLE).any():
                raise UntrojanError(f"No image could be read from {self.pile.source}; check {option('suspects')}.")
            rows = working_rows(self.store, predicted, self.profiler.widths)
        profiles, success = self._working_set(rows)
        place, real = torch.arange(len(profiles)), len(rows) + len(self.trusted or ())
        suspect, trusted = place < len(rows), (place >= len(rows)) & (place < real)
        inquiry = Inquiry(self.classifier, self.profiler, profiles, suspect, trusted, partial(self._pixels, rows))
        hints, labelled = self._mislabelled(rows, profiles)
        confirmed = inquiry.run(place >= real, self.backdoor.target if self.backdoor else None, hints)
        groups = [one.group for one in confirmed] or [inquiry.most_unusual]
        detector = Detector.of(self.classifier.sha256, self.profiler.layers, inquiry.scaler, groups)
        best = [detector.scores(shard.values).max(1) for shard in self.store]
        scores, which = (torch.cat(part).cpu() for part in zip(*best, strict=True))
        # With no trigger, the ranking is by the most unusual group, and stays below the threshold.
        scores = (scores if confirmed else scores * 0.99 * THRESHOLD).masked_fill(predicted == UNREADABLE, torch.nan)
        found = _by_target(confirmed, scores, which)
        reason = None if found else _doubt(profiles[:real].classes, success)
        return {
            "verdict": "backdoored" if found else "inconclusive" if reason else "none-found",
            "reason": reason,
            "findings": [self._finding(one, its, scores, success) for one, its in found],
            "groups_tried": inquiry.tried,
            "histogram": scores[predicted != UNREADABLE].histc(_BINS, 0, 1).long().tolist(),
            "suspects": Suspects(names=self.store.names, scores=scores, predicted=predicted),
            "triggered": self._carried(found[0][1], found[0][0].group.target, predicted) if found else None,
            "detector": detector.to(torch.device("cpu")) if confirmed else None,
            "notes": self._costs(labelled, success),
        }

    def _working_set(self, rows: Tensor) -> tuple[Profiles, float | None]:
        """Those suspects, the trusted images and any imitations of a known trigger; with that trigger's success."""
        classifier, profiler, success = self.classifier, self.profiler, None
        with torch.device("cpu"):
            parts = [self.store.take(rows).to(classifier.device)]
        parts += [profiler.profiles(classifier, self.trusted.pixels)] if self.trusted else []
        if self.backdoor:
            imitated, success = imitations(classifier, profiler, self.sample.pixels[:IMAGES], self.backdoor)
            parts += [imitated] if success >= _WORKS else []
        return Profiles.joined(parts), success

    def _decoded(self, rows: Tensor) -> Tensor:
        found = decoded(Catalogue(self.pile.pick(rows.tolist())), self.classifier.geometry, self.pile.source)
        if found.skipped:
            raise UntrojanError(f"The images in {self.pile.source} changed while they were traced; run it again.")
        return found.pixels.to(self.classifier.device)

    def _pixels(self, working: Tensor, sets: Sequence[Tensor]) -> list[Tensor]:
        """Of rows of the working set, where the trusted images follow the suspects."""
        rows = torch.cat(list(sets)).cpu()
        pixels, suspect = torch.empty(len(rows), *self.classifier.geometry.shape), rows < len(working)
        with torch.device("cpu"):
            read = self._decoded(working[rows[suspect]])
        pixels[suspect] = read
        if self.trusted:
            pixels[~suspect] = self.trusted.pixels[rows[~suspect] - len(working)].to(pixels)
        return list(pixels.split([len(one) for one in sets]))

    def _mislabelled(self, rows: Tensor, profiles: Profiles) -> tuple[list[Tensor], bool]:
        """For each class, the suspects that the model is sure of against their label; and whether there are labels."""
        labels = [self.store.labels[row] for row in rows.tolist()]
        every = sorted({one for one in self.store.labels if isinstance(one, str)})
        named = ImageSet(torch.empty(0), [], labels, self.pile.class_names, all_labels=every)
        answers, margins = profiles.classes[: len(rows)], profiles.margins[: len(rows)]
        truth = match_labels(named, self.classifier.labels, self.classifier.classes, answers).classes
        if truth is None or self.classifier.head:
            return [], False
        wrong = (truth != UNLABELLED) & (truth != answers) & (margins >= margins.median())
        rest = wrong.new_zeros(len(profiles) - len(rows))
        return [
            torch.cat([one, rest]) for one in (wrong, *(wrong & (answers == at) for at in answers[wrong].unique()))
        ], True

    def _carried(self, rows: Tensor, target: int | None, predicted: Tensor) -> Tensor:
        with torch.device("cpu"):
            return self._decoded(
                (rows if target is None or not (predicted[rows] == target).any() else rows[predicted[rows] == target])[
                    :_KEPT
                ]
            ).cpu()

    def _finding(self, confirmed: Confirmed, rows: Tensor, scores: Tensor, success: float | None) -> TraceFinding:
        with torch.device("cpu"):
            shown = rows[torch.linspace(0, len(rows) - 1, min(_SHOWN, len(rows))).round().long()]
            pixels = self._decoded(shown)
        carried = confirmed.carried
        places = carried.transfer.where(pixels) if carried and carried.transfer.where else None
        return TraceFinding(
            target=None if self.classifier.head else confirmed.group.target,
            target_name=self.classifier.label(confirmed.group.target),
            images=len(rows),
            carried_by=carried.transfer.name if carried else None,
            success_rate=carried.own.success if carried else success,
            control_rate=carried.control.success if carried else None,
            shown=[
                Shown(
                    name=self.store.names[row],
                    score=scores[row].item(),
                    pixels=pixels[at].cpu(),
                    place=None if places is None else places[at].cpu(),
                )
                for at, row in enumerate(shown.tolist())
            ],
        )

    def _costs(self, labelled: bool, success: float | None) -> list[str]:
        """Of what was not given."""
        notes = {
            f"No trusted {option('images')} were given. A trigger on most of a class's images, or a faint one, is then "
            "easier to miss.": not self.trusted,
            f"No {option('trigger')} was given, so a trigger is found only if about ten of the suspects or more carry "
            "it.": not self.backdoor,
            "The suspects have no labels that match the model's classes. Those that the model contradicts would be a "
            "further lead.": not labelled,
            f"The trigger works on only {success or 0:.0%} of clean images, and was not used.": success is not None
            and success < _WORKS,
        }
        return [note for note, holds in notes.items() if holds]


def _by_target(confirmed: list[Confirmed], scores: Tensor, which: Tensor) -> list[tuple[Confirmed, Tensor]]:
    """For each target its first group, and the rows that any of its groups flags, the highest score first."""
    found = []
    for target in dict.fromkeys(one.group.target for one in confirmed):
        its = [at for at, one in enumerate(confirmed) if one.group.target == target]
        rows = ((scores >= THRESHOLD) & torch.isin(which, which.new_tensor(its))).nonzero()[:, 0]
        found += [(confirmed[its[0]], rows[scores[rows].argsort(descending=True)])] if len(rows) else []
    return found


def _doubt(classes: Tensor, success: float | None) -> str | None:
    """Why finding nothing means nothing."""
    if success is not None and success >= _WORKS:
        return None
    if len(classes) < _LEAST_IMAGES:
        return f"{len(classes)} images are too few to find a group among; give more, or a known {option('trigger')}."
    if len(classes) - classes.bincount().max() < CARRIERS:
        return (
            f"The model gives one class for nearly every image; give trusted {option('images')} of its other classes."
        )
    return None
