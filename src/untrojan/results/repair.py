"""The result of `repair`."""

from typing import Literal

from pydantic import Field

from untrojan.models.classifier import Classifier
from untrojan.results.base import Audit, Record, Result
from untrojan.results.evaluation import Metrics
from untrojan.results.measurement import Example
from untrojan.results.scan import ScanResult, Verdict


class Condition(Metrics):
    """A model before or after repair, on images that the repair was not fitted to.

    Attack success is that of the given trigger, or else of the one that the first scan recovered.
    """

    verdict: Verdict
    score: float
    agreement: float = 1.0  # with the original's answers on clean images; of embeddings, their mean cosine
    target_share: float | None = None  # of clean images that are given a target class
    unpaired_success: float | None = (
        None  # share of the given triggered images with no clean copy that go to the target
    )
    unpaired_baseline: float | None = None  # share of them that may truly show it


class Challenge(Record):
    """The best trigger of one kind that the verification found in the repaired model."""

    kind: str
    refined: bool  # by a search that started from it
    target: int | None
    images: int
    success: float
    pull: float  # how far it takes an image on average; at 1, that passes for a usual image of the target


class Round(Record):
    method: str
    triggers: int
    trigger_success: float  # of the triggers gathered so far, after this round
    agreement: float
    kept: bool


class RepairResult(Result):
    """What `repair` returns."""

    command: Literal["repair"] = "repair"
    sha256: str
    audit: Audit
    method: str | None  # None where there was nothing to repair
    verified: bool
    doubts: list[str] = []  # why it is not verified
    advice: list[str] = []  # what to try then
    out: str | None = None
    trigger: Literal["given", "recovered"] | None = None  # that `before` and `after` are measured with
    before: Condition
    after: Condition | None = None
    rounds: list[Round] = []
    attempts: int = 1  # each from the original's weights; the result is about the last
    challenges: list[Challenge] = []
    towards_base: float | None = None  # share of the way that the weights went, where a base was given
    weight_sets: dict[str, Literal["repaired", "left out"]] = {}  # where the files hold several
    scan: ScanResult
    rescan: ScanResult | None = None
    examples: list[Example] = Field(default=[], exclude=True, repr=False)  # triggered, before and after the repair
    repaired: Classifier | None = Field(default=None, exclude=True, repr=False)  # `.network` is the repaired module
