"""The result of `explain`."""

from typing import Literal

from pydantic import Field
from torch import Tensor

from untrojan.results.base import Audit, Record, Result
from untrojan.results.evaluation import Metrics
from untrojan.results.measurement import Example
from untrojan.results.scan import ScanResult, ZScores


class Steering(Record):
    attack_success: float  # of clean images, with the direction added
    recovered_accuracy: float  # of triggered images, with it subtracted


class Layer(Record):
    layer: int
    name: str
    cls: Steering  # at the class token, or by the mean over tokens where there is none
    all: Steering


class Component(Record):
    layer: int
    head: int | None  # None for the MLP
    share: float  # of the direction, written by this component
    success_alone: float | None = None  # attack success with this component's output replaced by the clean one
    success_so_far: float | None = None  # ... and those of all ranked above it


class AdversarialRun(Record):
    """One PGD run. Its class of interest is the target for clean images, and the original for triggered ones."""

    steps: int
    images: int
    flipped: float
    to_class_of_interest: float
    mean_steps_to_flip: float | None
    destinations: dict[int, int]
    cosine_of_interest: list[float | None]  # the mean at each layer
    cosine_of_others: list[float | None]
    cosines: Tensor | None = Field(default=None, exclude=True, repr=False)  # [images, layers]
    of_interest: Tensor | None = Field(default=None, exclude=True, repr=False)  # [images]


class ExplainResult(Result):
    """What `explain` returns."""

    command: Literal["explain"] = "explain"
    sha256: str
    audit: Audit
    accuracy: float | None = None  # where the images have labels
    scan: ScanResult | None = None  # where no trigger was given
    target: int | None = None
    target_name: str | None = None
    architecture: str | None = None
    has_class_token: bool = False
    baseline: Metrics | None = None
    layers: list[Layer] = []
    best_layer: int | None = None  # an index into `layers`
    circuit: list[Component] = []
    from_clean: AdversarialRun | None = None
    from_triggered: AdversarialRun | None = None
    z_scores: ZScores | None = None
    directions: list[Tensor] = Field(default=[], exclude=True, repr=False)  # [width] for each layer
    projection: Tensor | None = Field(
        default=None, exclude=True, repr=False
    )  # [clean or triggered, images, 2] at the best layer
    examples: list[Example] = Field(default=[], exclude=True, repr=False)
