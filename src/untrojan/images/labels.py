"""Matching the images' labels to a model's classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.images.imageset import ImageSet

UNLABELLED = -1


@dataclass(frozen=True)
class Truth:
    classes: Tensor | None  # [N], UNLABELLED for some; None where nothing can be scored
    mismatch: str | None = None


def match_labels(images: ImageSet, model_labels: Sequence[str] | None, class_count: int) -> Truth:
    """By name where the names agree, else by number. Anything else is a mismatch, never a guess."""
    given: set[int | str | None] = set(images.labels) - {None, UNLABELLED}
    if not given:
        return Truth(None)
    own = images.class_names
    spoken = {
        label: own[label] if own and isinstance(label, int) and 0 <= label < len(own) else label for label in given
    }
    known = _index_by_name(model_labels or ())
    matched = {label: known.get(_plain(name)) if isinstance(name, str) else None for label, name in spoken.items()}
    if None in matched.values() and (not own or len(own) == class_count):
        numbers = {label: _number(label) for label in given}
        if all(number is not None and number < class_count for number in numbers.values()):
            matched = numbers
    if unknown := sorted(str(spoken[label]) for label, index in matched.items() if index is None):
        return Truth(
            None,
            f"The images' classes ({', '.join(unknown[:3])}{', ...' * (len(unknown) > 3)}) match none of the model's "
            f"{class_count} by name or number, so accuracy is not scored; "
            f"{option('labels')} names the model's classes.",
        )
    return Truth(torch.tensor([matched.get(label, UNLABELLED) for label in images.labels]))


def own_classes(images: ImageSet) -> list[str]:
    """The classes a model trained on these images would have."""
    given = {label for label in images.labels if label not in (None, UNLABELLED)}
    if len(given) < 2:
        raise UntrojanError(
            "Training needs labelled images of two or more classes; give class folders or a label column."
        )
    if images.class_names:
        return list(images.class_names)
    numbers = [number for label in given if (number := _number(label)) is not None]
    if len(numbers) == len(given):
        return [str(number) for number in range(max(numbers) + 1)]
    return sorted(map(str, given))


def _number(label: int | str | None) -> int | None:
    return int(str(label)) if str(label).isdecimal() else None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _index_by_name(labels: Sequence[str]) -> dict[str, int]:
    """Whole labels, and the synonyms in labels such as "tench, Tinca tinca", where they name one class only."""
    whole, synonyms = defaultdict(set), defaultdict(set)
    for index, label in enumerate(labels):
        whole[_plain(label)].add(index)
        for synonym in label.split(","):
            synonyms[_plain(synonym)].add(index)
    return {name: min(indices) for name, indices in (synonyms | whole).items() if len(indices) == 1}
