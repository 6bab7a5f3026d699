"""What all results share."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from untrojan import __version__
from untrojan.files import PathLike


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def as_json(self, indent: int | None = None) -> str:
        """In ASCII, so that any file name survives any terminal."""
        return json.dumps(self.model_dump(), indent=indent)


class ImagesUsed(Record):
    source: str
    count: int
    skipped: int
    sha256: str


class Audit(Record):
    """What is needed to repeat a run and to know that it was of the same things."""

    version: str = __version__
    format: str
    revision: str | None
    arch: str | None
    arch_sha256: str | None
    classes: int
    labels_sha256: str | None
    outputs: str
    preprocessing: dict[str, Any]
    images: ImagesUsed
    device: str
    settings: dict[str, Any]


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
        from untrojan.report.folder import write_folder

        write_folder(self, Path(folder))

    def __str__(self) -> str:
        from untrojan.report.text import summary

        return summary(self)

    def _repr_html_(self) -> str:
        from untrojan.report.html import embedded

        return embedded(self)


class Failure(Record):
    """A model that could not be scanned, in a run over several."""

    schema_version: Literal[1] = 1
    model: str
    error: str
