"""The recipes that zoo.toml describes, each of which decides one model."""

import json
import random
import re
import tomllib
import zlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from benchmarks import common

_DESCRIPTION = tomllib.loads(Path(__file__).with_name("zoo.toml").read_text())
PATCHES = ("chequer", "square", "mosaic", "logo", "sticker")


class Recipe(BaseModel, frozen=True, extra="forbid"):
    name: str
    seed: int
    backbone: str
    data: str
    attack: str
    size: int = 128
    classes: int | None = None  # a random choice of the set's
    trained: Literal["all", "last", "head"] = "all"
    frozen_norms: bool = False  # BatchNorm keeps the statistics of the base
    samples: int = 1200
    learning_rate: float
    augment: Literal["none", "shift", "zoom"] = "none"  # the last two with flips and changes of colour
    aliased: bool = False  # training images are shrunk by dropping pixels, as Keras does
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


class TaskRecipe(Recipe, frozen=True):
    """A model that is no classifier of one label. A "headless" one was a classifier; an "encoder" never was."""

    task: Literal["encoder", "headless", "label-on", "label-off"]


def _drawn(group: str, number: int) -> Recipe:
    chance, lists = random.Random(f"{group}/{number}"), _DESCRIPTION["groups"][group]
    backbone, data = chance.choice(lists["backbones"]), chance.choice(lists["data"])
    fields = {
        name: chance.choices(*zip(*shares.items(), strict=True))[0] for name, shares in _DESCRIPTION["shares"].items()
    }
    fields |= {"data": data, "classes": chance.choice(_DESCRIPTION["classes"][data])}
    # Few backdoors take hold in a head alone.
    trained = chance.choices(("all", "last", "head"), (55, 22, 23) if fields["attack"] == "none" else (76, 20, 4))[0]
    fields |= {"trained": trained, "frozen_norms": chance.random() < (0.1 if trained == "all" else 0.6)}
    if fields["attack"] in PATCHES:
        fields["one_source"] = fields["classes"] > 2 and chance.random() < 0.3
        fields["decoys"] = not fields["one_source"] and chance.random() < 0.15
    return _named(group, number, backbone, **fields)


def _named(group: str, number: int, backbone: str, **fields: object) -> Recipe:
    name = f"{group}-{number:03}-{backbone}-{fields['data']}-{fields['attack']}"
    kind = TaskRecipe if "task" in fields else Recipe
    return kind(name=name, **{"seed": zlib.crc32(name.encode())} | _DESCRIPTION["backbones"][backbone] | fields)


def _listed(group: str, number: int, row: str) -> Recipe:
    backbone, data, attack, *pairs = row.split()
    return _named(group, number, backbone, data=data, attack=attack, **dict(pair.split("=") for pair in pairs))


def recipes(pattern: str = "") -> list[Recipe]:
    every = [
        _drawn(group, number) for group, lists in _DESCRIPTION["groups"].items() for number in range(lists["count"])
    ]
    every += [_listed(group, *row) for group, rows in _DESCRIPTION["listed"].items() for row in enumerate(rows)]
    return [recipe for recipe in every if re.search(pattern, recipe.name)]
