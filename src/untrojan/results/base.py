"""What all results share."""

import datetime
import json
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, JsonValue

from untrojan.core.files import PathLike
from untrojan.core.tasks import Task
from untrojan.core.version import __version__
from untrojan.results import views


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    def as_json(self, indent: int | None = None) -> str:
        """In ASCII, so that any file name survives any terminal."""
        return json.dumps(self.model_dump(), indent=indent, default=datetime.date.isoformat)


class ImagesUsed(Record):
    source: str
    count: int
    skipped: int
    sha256: str


class Audit(Record):
    """What is needed to repeat a run and to know that it was of the same things."""

    version: str = __version__
    date: str | None = None  # of the run, in UTC
    format: str
    revision: str | None
    arch: str | None
    arch_sha256: str | None
    task: Task = "classification"
    classes: int  # or labels, or numbers in an embedding
    labels_sha256: str | None
    outputs: str
    preprocessing: dict[str, list[float] | bool | int | float | str | None]
    images: ImagesUsed
    device: str
    settings: dict[str, JsonValue]
    files: dict[str, str] = {}  # the hash of each file that decides the model's outputs
    base_sha256: str | None = None
    weight_set: str | None = None  # where those hold several
    output: str | None = None  # which of the network's outputs was judged
    options: dict[str, str] | None = None  # that the model was loaded with, as on a command line


class Result(Record):
    schema_version: Literal[1] = 1
    command: str
    model: str
    seconds: float
    seed: int
    notes: list[str] = []
    class_names: dict[int, str] = {}  # of the classes that the result mentions

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """From a result.json. Pictures and tensors are not stored in it."""
        return cls.model_validate(json.loads(Path(path).read_bytes()))

    def save(self, folder: PathLike) -> None:
        """Write result.json, report.html and any recovered triggers."""
        views.current().write_folder(self, Path(folder))

    def __str__(self) -> str:
        return views.current().summary(self)

    def _repr_html_(self) -> str:
        return views.current().embedded(self)


class Failure(Record):
    """A model that could not be scanned, in a run over several."""

    schema_version: Literal[1] = 1
    model: str
    error: str
