"""A sample of some source's images, chosen but not yet decoded."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from torch import Tensor


@dataclass(frozen=True)
class Entry:
    name: str
    label: int | str | None
    read: Callable[[int | None], Tensor]  # given the side that will do, if the picture is not needed whole


@dataclass(frozen=True)
class Catalogue:
    entries: list[Entry]
    class_names: Sequence[str] | None = None  # what integer labels stand for, where the source says
    all_labels: Sequence[str] = ()  # every label that is text, in the sample or not, sorted


def spread(groups: Sequence[Hashable], limit: int, seed: int) -> list[int]:
    """Up to `limit` positions in random order, taken from all groups in turn."""
    members = defaultdict(list)
    chance = random.Random(seed)
    for position in chance.sample(range(len(groups)), len(groups)):
        members[groups[position]].append(position)
    turns: Iterable[tuple[int | None, ...]] = zip_longest(*members.values())
    chosen = [position for turn in turns for position in turn if position is not None][:limit]
    chance.shuffle(chosen)
    return chosen
