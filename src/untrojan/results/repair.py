"""The result of `repair`."""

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
    agreement: float = 1.0  # with the original's answers on clean images
    target_share: float | None = None  # of clean images that are given a target class


class Round(Record):
    method: str
    triggers: int
    trigger_success: float  # of the triggers gathered so far, after this round
    agreement: float
    kept: bool


class RepairResult(Result):
    command: str = "repair"
    sha256: str
    audit: Audit
    method: str | None  # None where there was nothing to repair
    verified: bool
    doubts: list[str] = []  # why it is not verified
    out: str | None = None
    before: Condition
    after: Condition | None = None
    rounds: list[Round] = []
    scan: ScanResult
    rescan: ScanResult | None = None
    examples: list[Example] = Field(default=[], exclude=True, repr=False)  # triggered, before and after the repair
    repaired: Classifier | None = Field(default=None, exclude=True, repr=False)  # `.network` is the repaired module
