"""What a loader is told, and what it learns from a model's files."""

from dataclasses import dataclass

from torch import nn

from untrojan.models.origin import Origin
from untrojan.models.preprocessing import Numbers


@dataclass(frozen=True)
class Stated:
    """Facts about the input, from the model's files or from the user. None where nothing is said."""

    mean: Numbers | None = None
    std: Numbers | None = None
    size: tuple[int, int] | None = None
    channels: int | None = None
    labels: list[str] | None = None
    crop: float | None = None
    interpolation: str | None = None
    upsample: int | None = None

    def over(self, other: "Stated") -> "Stated":
        return Stated(**vars(other) | {name: value for name, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class Loaded:
    network: nn.Module
    origin: Origin
    stated: Stated
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """What the user said about the model."""

    arch: str | None
    stated: Stated
    trust_code: bool
