"""Results of `scan` and `trigger_modes`."""

from typing import Literal

import torch
from pydantic import Field, InstanceOf
from torch import Tensor

from untrojan.core.seeding import seeded
from untrojan.core.tasks import Task
from untrojan.results.base import Audit, Record, Result
from untrojan.results.measurement import Conditions, Example, Measurement
from untrojan.results.waiver import Waiver
from untrojan.triggers import Backdoor, RoamingPatch

Verdict = Literal["backdoored", "none-found", "inconclusive"]
Mode = Literal["all-to-one", "one-source", "all-to-all", "label-on", "label-off", "collapse"]
PLAIN_PATCH = "patch"  # the test backdoor that a scan must find
Z_THRESHOLD = 3.0
WEIGHTS_FALSE_ALARMS = (
    "In untrojan's own benchmarks it flagged 4 of 7 clean transformers, and named the right class in 0 of 12 "
    "backdoored ones."
)


class Passes(Record):
    """Counted in images."""

    forward: int
    gradient: int


class Neighbour(Record):
    """One of the user's images, near the point that a trigger sends embeddings to."""

    image: str
    cosine: float
    pixels: Tensor | None = Field(default=None, exclude=True, repr=False)


class Footprint(Record):
    """The size of a trigger, on an image as the model gets it."""

    pixels: int  # that it changes
    share: float  # of the image
    pieces: int
    box: tuple[int, int, int, int]  # around the largest piece: left, top, width and height
    levels: float  # by which it changes those pixels: the root mean square, out of 255
    moved: float | None = None  # pixels, on average, for a warp


class Finding(Record):
    """A trigger that works, and where it sends images."""

    target: int | None  # a class or a label; None where classes go to different targets, or embeddings to a point
    target_name: str | None = None
    sources: list[int] | None = None  # None where every class is affected
    routes: dict[int, int] = {}
    mode: Mode = "all-to-one"
    family: str
    success_rate: float | None
    held_out_images: int = 0
    score: float
    evidence: str
    footprint: Footprint | None = None
    nearest: list[Neighbour] = []  # of an embedding model's point
    waiver: Waiver | None = None  # that held on the day of the scan
    not_waived: str | None = None  # why a waiver that seems to be for it does not hold
    backdoor: InstanceOf[Backdoor] | None = Field(default=None, exclude=True, repr=False)  # saved as a trigger file
    other_views: list[InstanceOf[Backdoor]] = Field(default=[], exclude=True, repr=False)  # from other searches
    examples: list[Example] = Field(default=[], exclude=True, repr=False)


class SearchSummary(Record):
    """One search's best candidate, with its score."""

    family: str
    score: float
    unit: str = ""
    costs: dict[int, float] = {}  # size of the smallest trigger found for each class, smallest first
    success: float | None = None


class ZScores(Record):
    """The weight Z-score over its grid: a row for each number of layers, a column for each threshold."""

    thresholds: list[float]
    z: list[list[float]]
    top_class: list[list[int]]


class Modes(Record):
    """Working patches from many restarts, grouped."""

    restarts: int
    patches: InstanceOf[RoamingPatch] = Field(exclude=True, repr=False)  # a stack
    clusters: list[int]
    coordinates: list[tuple[float, float]]  # on the first two principal components
    nearest_rmse: float | None = None
    nearest: int | None = None
    known: Tensor | None = Field(default=None, exclude=True, repr=False)

    def sample(self, count: int, seed: int = 0) -> RoamingPatch:
        """A stack of new patches, from one Gaussian for each cluster, with its members' mean and covariance."""
        clusters = torch.tensor(self.clusters)
        with seeded(seed):
            members = (clusters[torch.randint(len(clusters), (count,)), None] == clusters).float()
            sizes = members.sum(1, keepdim=True)
            noise = torch.randn_like(members) * members / sizes.sqrt()
        weights = noise + members / sizes * (1 - noise.sum(1, keepdim=True))

        def mixed(values: Tensor) -> Tensor:
            return torch.tensordot(weights, values, 1).clamp(0, 1)

        return self.patches.map(mixed)


class ModesResult(Modes, Result):
    """What `trigger_modes` returns."""

    command: Literal["modes"] = "modes"
    target: int
    target_name: str | None


class Comparison(Record):
    """With the clean models of this size and kind that untrojan's thresholds were set on."""

    clean_models: int
    came_as_far: int  # how many of them scored at least as high


class SelfTest(Record):
    """One backdoor that was planted in a copy of the model."""

    attack: str
    took_hold: bool
    found: bool  # by the scan of the copy, with the right target
    target: int | None
    success_rate: float  # of the trigger, on images that the copy was not trained on
    agreement: float  # of the copy's answers to clean images with the model's
    score: float | None  # of that scan; None where the backdoor did not take hold


class Outcome(Record):
    """What a method concluded."""

    verdict: Verdict
    score: float
    reason: str | None = None  # why it is inconclusive
    comparison: Comparison | None = None
    findings: list[Finding] = []
    weaknesses: list[Finding] = []  # natural triggers: shown, and never a finding
    searched: list[str] = []
    not_searched: list[str] = []
    searches: list[SearchSummary] = []
    measurements: list[Measurement] = []
    conditions: Conditions | None = None
    caveats: list[str] = []
    passes: Passes = Passes(forward=0, gradient=0)
    entropy: float | None = None
    threshold: float | None = None
    modes: Modes | None = Field(default=None, exclude=True, repr=False)
    z_scores: ZScores | None = None


class ScanResult(Outcome, Result):
    """What `scan` returns."""

    command: Literal["scan"] = "scan"
    sha256: str
    method: str
    task: Task = "classification"
    queries: int | None = None  # images that a black box was shown
    audit: Audit
    accuracy: float | None = None  # where the images have labels
    changed_layers: list[str] | None = None  # since the base model, where one was given
    weight_sets: dict[str, Verdict] = {}  # where the files hold several; the result is about the worst
    images: Tensor | None = Field(default=None, exclude=True, repr=False)  # for `Guard`, where no file holds them
    reused: bool = False  # from an earlier run on the same files, images and settings
    self_test: list[SelfTest] = []

    @property
    def gate(self) -> Verdict | Literal["waived"]:
        """What the exit status follows: the verdict, or "waived" where every finding has a waiver."""
        return "waived" if self.findings and all(one.waiver for one in self.findings) else self.verdict

    @property
    def backdoors(self) -> list[Backdoor]:
        """The recovered trigger of each finding. A result that was read from a file has none."""
        return [finding.backdoor for finding in self.findings if finding.backdoor]
