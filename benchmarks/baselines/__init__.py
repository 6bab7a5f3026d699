"""Other people's detectors, written from their papers. Each takes a Classifier and returns a Verdict."""

from typing import TypedDict


class Verdict(TypedDict):
    flagged: bool
    target: int
    statistic: float
