"""The decision rule. Every search yields evidence on one scale, whose zero is the line; the strongest decides.

The constants were set on the zoo's tuning half, and checked against other people's clean models.
docs/scanning.md gives the reasoning.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

NEAR_THE_LINE = 0.25  # a race that ends closer than this is run again
SUSPICIOUS = 0.5  # a race that ends closer than this below the line earns a search for blended pictures
DOUBT = 0.04  # evidence this little below the line is inconclusive
CONFIRMED = 0.5  # held-out success that a finding needs
MOST_SUPPORT = 0.8  # that a second sign can add, so that it never convicts alone
_UNSETTLED = 0.2  # further evidence asked of a short race
_NATURAL_FOREIGNNESS = 0.35
_NATURAL_PROMINENCE = 1.3


@dataclass(frozen=True)
class CostRule:
    ratio: float  # how many times cheaper than its rivals a trigger of the `usual` size must be
    usual: float  # at 32x32
    weight: float  # of the trigger's own size, beside the ratio
    shrinkage: float  # natural triggers get cheaper by this power of the image's side
    dearest: float  # the most that a rival counts for, among 1,000 classes
    slack: float = 1.0  # how many times too dear a short race finds these triggers

    def evidence(self, cost: float, rivals: Sequence[float], side: float, classes: int, short: bool) -> float:
        """Rivals are the next-cheapest classes. The more classes were not raced, the likelier a cheaper one is."""
        rival = len(rivals) / sum(1 / one for one in rivals)  # a search that got stuck hardly counts
        rival = min(rival, (self.slack if short else 1) * self.dearest * (1000 / min(classes, 1000)) ** 0.4)
        smallness = math.log(self.usual * (32 / side) ** self.shrinkage / cost)
        return math.log(rival / cost / self.ratio) + self.weight * min(smallness, 1.0) - short * _UNSETTLED


PATCH = CostRule(ratio=2.2, usual=10 / 1024, weight=0.3, shrinkage=0.5, dearest=0.04, slack=1.5)
ADDITIVE = CostRule(ratio=1.9, usual=6 / 255, weight=0.35, shrinkage=0.2, dearest=8 / 255, slack=2.2)
SMOOTH = CostRule(ratio=2.2, usual=14 / 255, weight=0.35, shrinkage=0.2, dearest=20 / 255)
ONE_SOURCE = CostRule(ratio=1.7, usual=3 / 1024, weight=0.5, shrinkage=0.5, dearest=0.04)

# Success that a trigger of a fixed, mild strength must reach.
SUCCESS_LINES = {
    "warp": 0.5,
    "filter": 0.75,
    "quantise": 0.72,
    "rotation": 0.88,
    "sinusoid": 0.96,
    "foreign sinusoid": 0.75,
    "window": 0.93,
    "all-to-all": 0.4,
    "sticker": 0.7,
}


def success_evidence(kind: str, success: float) -> float:
    line = SUCCESS_LINES[kind]
    return (success - line) / (line if success < line else 1 - line) * 1.5


def foreignness_support(foreignness: float) -> float:
    return min(max(1.5 * (foreignness - _NATURAL_FOREIGNNESS), 0), MOST_SUPPORT)


def prominence_support(prominence: float) -> float:
    """Prominence: how many times more the best random sticker does for this class than any does for another."""
    return min(1.5 * math.log(max(prominence / _NATURAL_PROMINENCE, 1)), MOST_SUPPORT)


def window_evidence(lead_over_mirrored: float, foreignness: float) -> float:
    return min(2 * (lead_over_mirrored - 0.3), 3 * (foreignness - 0.5))


def wave_evidence(success: float, foreignness: float) -> float:
    """Strong stripes herd clean models too, but through their ordinary features."""
    foreign = min(success_evidence("foreign sinusoid", success), 3 * (foreignness - _NATURAL_FOREIGNNESS))
    return max(foreign, success_evidence("sinusoid", success))
