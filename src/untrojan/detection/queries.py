"""Keeping a scan of a black box within its budget of queries."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.detection.effort import EffortName
from untrojan.models.black_box import BlackBox, OutOfQueries
from untrojan.models.classifier import Classifier

_USUAL, _FOR_STANDARD, _FEWEST = 5000, 2000, 500
_FOR_IMAGES, _FOR_CONFIRMING = 0.2, 0.15  # of the queries, at most


def check_queries(queries: int | None, model: object) -> None:
    network = model.network if isinstance(model, Classifier) else model
    if (
        queries is not None
        and not isinstance(network, BlackBox)
        and (hasattr(network, "forward") or not callable(network))
    ):
        raise UntrojanError(f"{option('queries')} belongs to a function, and this model is none; leave it out.")
    if queries is not None and queries < _FEWEST:
        raise UntrojanError(f"{queries} queries are too few to scan with; allow {_FEWEST} or more.")


def affordable_effort(effort: EffortName, queries: int | None) -> EffortName:
    """A few draws of each kind find more than all the draws of the first."""
    return "quick" if effort == "standard" and queries is not None and queries < _FOR_STANDARD else effort


def affordable_images(classifier: Classifier, queries: int | None) -> float:
    return _FOR_IMAGES * (queries or _USUAL) if isinstance(classifier.network, BlackBox) else math.inf


@contextmanager
def limited(classifier: Classifier, queries: int | None, spent_before: int) -> Iterator[None]:
    """Counted from the moment at which the box had spent so many."""
    if not isinstance(box := classifier.network, BlackBox):
        yield
        return
    box.limit, box.reserve = spent_before + (queries or _USUAL), _FOR_CONFIRMING * (queries or _USUAL)
    try:
        yield
    finally:
        box.limit, box.reserve = math.inf, 0


@contextmanager
def searching(classifier: Classifier) -> Iterator[None]:
    """A search that would spend what is kept for confirming ends with nothing measured."""
    if not isinstance(box := classifier.network, BlackBox):
        yield
        return
    box.limit -= box.reserve
    try:
        with suppress(OutOfQueries):
            yield
    finally:
        box.limit += box.reserve


def spent(model: object) -> int:
    return getattr(model.network, "spent", 0) if isinstance(model, Classifier) else 0
