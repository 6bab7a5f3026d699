"""The rows of zoo.toml, each of which decides one model."""

import json
import re
import tomllib
import zlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from benchmarks import common

_DESCRIPTION = tomllib.loads(Path(__file__).with_name("zoo.toml").read_text())


class Recipe(BaseModel, frozen=True, extra="forbid"):
    name: str
    seed: int
    backbone: str
    data: str
    attack: str
    size: int = 128
    classes: int | None = None  # a random choice of the set's
    trained: Literal["all", "last", "head"] = "all"
    samples: int = 1200
    learning_rate: float
    augment: bool = False
    unbalanced: bool = False
    rate: float = 0.15
    place: Literal["corner", "inside", "anywhere"] = "corner"
    one_source: bool = False
    decoys: bool = False

    @property
    def folder(self) -> Path:
        """Holds `model/`, `images/` and `truth.json`."""
        return common.model_folder("finetuned", self.name, self.model_dump())

    @property
    def truth(self) -> dict:
        return json.loads((self.folder / "truth.json").read_text())


def _parse(group: str, row: str) -> Recipe:
    backbone, data, attack, *pairs = row.split()
    name = "-".join([group, *row.partition(" seed=")[0].split()])
    options = {"seed": zlib.crc32(name.encode())} | _DESCRIPTION["backbones"][backbone]
    return Recipe(name=name, data=data, attack=attack, **options | dict(pair.split("=") for pair in pairs))


def recipes(pattern: str = "") -> list[Recipe]:
    every = [_parse(group, row) for group, rows in _DESCRIPTION["models"].items() for row in rows]
    return [recipe for recipe in every if re.search(pattern, recipe.name)]
