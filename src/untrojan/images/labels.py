"""Matching the images' labels to a model's classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.images.imageset import ImageSet

UNLABELLED = -1
_FITS = 0.5  # of the way from chance to perfect, for an order that nothing states
type Label = int | str | None


@dataclass(frozen=True)
class Truth:
    classes: Tensor | None  # [N], UNLABELLED for some; None where nothing can be scored
    note: str | None = None  # how the labels were matched where that is not plain, or why they were not

    def accuracy(self, predicted: Tensor) -> float | None:
        if self.classes is None:
            return None
        return (predicted == self.classes)[self.classes != UNLABELLED].float().mean().item()


def match_labels(
    images: ImageSet, model_labels: Sequence[str] | None, class_count: int, predicted: Tensor | None = None
) -> Truth:
    """By name where names agree, else by number, or in the order that the model's `predicted` answers fit."""
    own = images.class_names
    spoken = {
        label: own[label] if own and isinstance(label, int) and 0 <= label < len(own) else label
        for label in set(images.labels) - {None, UNLABELLED}
    }
    if not spoken:
        return Truth(None)

    def truth(matched: Mapping[Label, int], note: str | None = None) -> Truth:
        return Truth(torch.tensor([matched.get(label, UNLABELLED) for label in images.labels]), note)

    known = _index_by_name(model_labels or ()) | _imagenet_ids(spoken.values(), class_count)
    named = {
        label: known[_plain(name)] for label, name in spoken.items() if isinstance(name, str) and _plain(name) in known
    }
    unknown = sorted(str(name) for label, name in spoken.items() if label not in named)
    listed = ", ".join(unknown[:3]) + ", ..." * (len(unknown) > 3)
    if named:
        return truth(
            named, f"The model has no class called {listed}; those images are not scored." if unknown else None
        )
    numbers = {label: number for label in spoken if (number := _number(label)) is not None and number < class_count}
    by_number = truth(numbers) if len(numbers) == len(spoken) and (not own or len(own) == class_count) else None
    if predicted is not None and len(images.all_labels) == class_count and not model_labels:
        order: dict[Label, int] = {label: index for index, label in enumerate(images.all_labels)}
        as_text = truth(
            order, "The images' classes were matched in the order of their names as text, which fits the model."
        )
        to_beat = max((1 - _FITS) / class_count + _FITS, (by_number and by_number.accuracy(predicted)) or 0)
        if (as_text.accuracy(predicted) or 0) > to_beat:
            return as_text
    return by_number or Truth(
        None,
        f"The images' classes ({listed}) match none of the model's {class_count} by name or number, "
        f"so accuracy is not scored; {option('labels')} names the model's classes.",
    )


def _imagenet_ids(names: Iterable[Label], class_count: int) -> dict[str, int]:
    """Folders such as n01440764 are WordNet ids, whose order ImageNet's 1,000 classes have."""
    if class_count != 1000 or not all(re.fullmatch(r"n\d{8}", str(name)) for name in names):
        return {}
    from timm.data import ImageNetInfo

    return {name: index for index, name in enumerate(ImageNetInfo().label_names())}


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
