"""The file that makes a folder written by `plant` a model needing no options."""

from typing import Literal

from pydantic import BaseModel

from untrojan.core.tasks import Task
from untrojan.models.preprocessing import Preprocessing


class Manifest(BaseModel):
    format_version: Literal[1]
    arch: str
    labels: list[str]
    preprocessing: Preprocessing
    task: Task = "classification"
