"""Results of `scan` and `trigger_modes`."""

from typing import Any, Literal

from pydantic import Field

from untrojan.results.base import Audit, Record, Result

Verdict = Literal["backdoored", "none-found", "inconclusive"]


class Passes(Record):
    """Counted in images."""

    forward: int
    gradient: int


class Example(Record):
    """One held-out image, without and with a trigger."""

    clean: Any
    triggered: Any
    before: int
    after: int

    @classmethod
    def some(cls, clean: Any, triggered: Any, before: Any, after: Any) -> list["Example"]:
        """The first few of these batches, not the best."""
        rows = zip(clean[:6].cpu(), triggered[:6].cpu(), before.tolist(), after.tolist(), strict=False)
        return [cls(clean=x.clone(), triggered=y.clone(), before=was, after=now) for x, y, was, now in rows]


class Finding(Record):
    target: int | None  # None where classes go to different targets
    target_name: str | None = None
    sources: list[int] | None = None  # None where every class is affected
    routes: dict[int, int] = {}
    mode: Literal["all-to-one", "one-source", "all-to-all"] = "all-to-one"
    family: str
    success_rate: float | None
    held_out_images: int = 0
    score: float
    evidence: str
    backdoor: Any = Field(default=None, exclude=True, repr=False)  # a Backdoor; saved as a trigger file
    other_views: list[Any] = Field(default=[], exclude=True, repr=False)  # Backdoors that other searches found
    examples: list[Example] = Field(default=[], exclude=True, repr=False)


class Search(Record):
    """What one family's search measured."""

    family: str
    score: float
    unit: str = ""
    costs: dict[int, float] = {}  # size of the smallest trigger found for each class, cheapest first
    success: float | None = None


class ZScores(Record):
    """The weight Z-score over its grid: a row for each number of layers, a column for each threshold."""

    thresholds: list[float]
    z: list[list[float]]
    top_class: list[list[int]]


class Modes(Record):
    """Working patches from many restarts, grouped."""

    restarts: int
    patches: Any = Field(exclude=True, repr=False)  # a stack of RoamingPatch
    clusters: list[int]
    coordinates: list[tuple[float, float]]  # on the first two principal components
    nearest_rmse: float | None = None
    nearest: int | None = None
    known: Any = Field(default=None, exclude=True, repr=False)

    def sample(self, count: int, seed: int = 0) -> Any:
        """New patches, as a stack of triggers, from a Gaussian mixture fitted to the modes."""
        from untrojan.scanning.modes import sample_modes

        return sample_modes(self, count, seed)


class ModesResult(Modes, Result):
    command: str = "modes"
    target: int
    target_name: str | None


class Outcome(Record):
    """What a method concluded."""

    verdict: Verdict
    score: float
    reason: str | None = None  # why it is inconclusive
    findings: list[Finding] = []
    searched: list[str] = []
    not_searched: list[str] = []
    searches: list[Search] = []
    caveats: list[str] = []
    passes: Passes = Passes(forward=0, gradient=0)
    entropy: float | None = None
    threshold: float | None = None
    modes: Modes | None = Field(default=None, exclude=True, repr=False)
    z_scores: ZScores | None = None


class ScanResult(Outcome, Result):
    command: str = "scan"
    sha256: str
    method: str
    audit: Audit
