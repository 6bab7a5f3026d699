"""What a loader learns from a model's files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from untrojan.models.preprocessing import Numbers

Saver = Callable[[nn.Module, Path], None]


@dataclass(frozen=True)
class Origin:
    """Where a network came from, and how to write it back in the same form."""

    format: str
    sha256: str
    save: Saver
    suffixes: tuple[str, ...] = (".safetensors",)  # endings that a saved copy may have; none for a folder
    revision: str | None = None
    arch: str | None = None
    arch_sha256: str | None = None
    native: bool = True  # an ordinary torch module, which can be copied and rearranged for speed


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
