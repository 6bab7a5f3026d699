"""What a loader is told, and what it learns from a model's files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from untrojan.core.errors import UntrojanError
from untrojan.core.files import PathLike
from untrojan.core.options import option
from untrojan.core.tasks import Task
from untrojan.images.geometry import Resizer
from untrojan.models.origin import Origin
from untrojan.models.preprocessing import Numbers


@dataclass(frozen=True)
class Stated:
    """Facts about the input and the task, from the model's files or from the user. None where nothing is said."""

    mean: Numbers | None = None
    std: Numbers | None = None
    size: tuple[int, int] | None = None
    channels: int | None = None
    labels: list[str] | None = None
    crop: float | None = None
    interpolation: str | None = None
    upsample: int | None = None
    bgr: bool | None = None
    resizer: Resizer | None = None  # to `size`
    task: Task | None = None

    def over(self, other: Stated) -> Stated:
        if self.size not in (None, other.size) or self.channels not in (None, other.channels):
            other = replace(other, resizer=None)
        return Stated(**vars(other) | {name: value for name, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class Loaded:
    """One set of weights in its network. A loader returns every set in the files, the one that users get first."""

    network: nn.Module
    origin: Origin
    stated: Stated
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """What the user said about the model."""

    arch: str | None = None
    stated: Stated = Stated()
    trust_code: bool = False
    any_head: bool = False  # a base model may have none
    base: Callable[[], Path] | None = None  # fetches the model that an adapter belongs on
    labels: Sequence[str] | PathLike | None = None  # which make a classifier of CLIP


def refuse_code(name: object, what: str, way_round: str = "") -> UntrojanError:
    return UntrojanError(
        f"{name} was not loaded, because it holds {what}, which can run code; "
        f"{way_round}pass {option('trust_code', True)} if you trust its author, or ask for the weights as safetensors."
    )


def refuse_kind(name: object, kind: str) -> UntrojanError:
    return UntrojanError(
        f"{name} is {kind}, and untrojan judges only models that give labels or an embedding for an image."
    )
