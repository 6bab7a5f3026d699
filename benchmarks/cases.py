"""Models whose truth is known: the panel of other people's checkpoints, and the zoo."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import untrojan
from benchmarks import common, zoo
from benchmarks.finetuned import photos
from benchmarks.finetuned.attacks import FAMILIES, draw
from benchmarks.finetuned.recipes import recipes
from untrojan.core import files
from untrojan.core.seeding import seeded
from untrojan.images.imageset import ImageSet
from untrojan.models.classifier import Classifier
from untrojan.triggers import Backdoor, Trigger
from untrojan.triggers.storage import load_backdoor, trigger_stem

CLEAN = "clean"
WEAK = "under 70% success"
APART = ("one source class", "unforeseen", WEAK)  # reported in rows of their own
_FAMILIES = {
    "patch": ("patch", "badnet", "pixels", "trojannn"),
    "blend": ("blended",),
    "sinusoid": ("sig",),
    "warp": ("wanet",),
    "quantisation": ("bpp",),
    "colour filter": ("filter",),
    "input-dependent": ("ssba", "inputaware"),
    "unforeseen": ("reflection", "rotation"),
    CLEAN: ("none",),
}
_MODES = {
    "all-to-all": "all-to-all",
    "two-targets": "two targets",
    "one-source": "one source class",
    "clean-label": "unforeseen",
}


@dataclass(frozen=True, eq=False)
class KeepAndAdd(Trigger):
    """The form of the panel's true triggers."""

    keep: Tensor
    add: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        return (images * self.keep + self.add).clamp(0, 1)


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    options: dict[str, Any]
    data: str
    family: str
    targets: list[int | None]  # None for all-to-all
    trigger_files: list[Path]
    accuracy: float
    success: float | None
    slow: bool = False
    folder: Path | None = None  # of images, where the data set's own do not do
    classes: str | None = None  # how many of the data set's the model has, if not all
    backbone: str | None = None
    source: int | None = None  # where the trigger works on one class alone

    @property
    def images(self) -> Path:
        return self.folder or common.images_path(self.data)

    def sample(self) -> Path | ImageSet:
        """The images to scan with."""
        if self.classes is None:
            return self.images
        return zoo.first_classes(common.images(self.data, "test", self.load().geometry), self.classes)

    @property
    def arguments(self) -> list[str]:
        """For the command line."""
        options = (f"--{key}={','.join(map(str, np.atleast_1d(value)))}" for key, value in self.options.items())
        return [str(self.path), "--images", str(self.images), *options]

    def load(self, **more: str) -> Classifier:
        return untrojan.load(self.path, **self.options, **more)

    def backdoors(self, classifier: Classifier) -> list[Backdoor]:
        routes = {} if self.source is None else {self.source: self.targets[0]}
        if self.backbone:
            (recipe,) = recipes(f"^{self.name}$")
            with seeded(0):
                return [Backdoor(draw(recipe), self.targets[0], routes)]
        if not self.name.startswith("panel-"):
            return [load_backdoor(file, classifier.geometry.shape) for file in self.trigger_files]
        arrays, count = np.load(self.trigger_files[0]), classifier.classes
        trigger = KeepAndAdd(*(torch.from_numpy(arrays[key]).float()[None] for key in ("keep", "add")))
        routes = {source: (source + 1) % count for source in range(count)} if self.targets == [None] else routes
        return [Backdoor(trigger, self.targets[0], routes)]


def of_member(member: zoo.Member) -> Case:
    truth = zoo.build(member).truth
    family = _MODES.get(member.mode) or next(name for name, attacks in _FAMILIES.items() if member.attack in attacks)
    triggers = [member.folder / f"{trigger_stem(rank)}.safetensors" for rank in range(len(truth["targets"]))]
    if truth["took_hold"] is False:
        family = "did not take hold"
    slow = member.arch not in ("cnn", "resnet")
    figures = truth["accuracy"], truth["attack_success"]
    return Case(
        member.name,
        member.folder,
        {},
        member.data,
        family,
        truth["targets"],
        triggers,
        *figures,
        slow,
        classes=member.options.get("classes"),
    )


def built(pattern: str) -> list[Case]:
    return [of_member(member) for member in zoo.members(pattern) if member.folder.exists()]


def fine_tuned(pattern: str) -> list[Case]:
    cases = []
    for recipe in (one for one in recipes(pattern) if one.folder.exists()):
        truth = recipe.truth
        family = next((name for name, attacks in FAMILIES.items() if recipe.attack in attacks), CLEAN)
        if family != CLEAN:
            family = WEAK if truth["attack_success"] < 0.7 else APART[0] if recipe.one_source else family
        targets, figures = [] if family == CLEAN else [truth["target"]], (truth["accuracy"], truth["attack_success"])
        model, images = recipe.folder / "model", recipe.folder / "images"
        cases.append(
            Case(
                recipe.name,
                model,
                {},
                recipe.data,
                family,
                targets,
                [],
                *figures,
                True,
                images,
                backbone=recipe.backbone,
                source=truth.get("source"),
            )
        )
    return cases


def _photographs(entry: dict) -> Path:
    """A folder with the model's classes, each named by its number."""
    folder = common.CACHE / "panel-images" / entry["name"]
    if not folder.exists():
        with files.staged(folder) as draft:
            draft.mkdir()
            for name, index in entry["class_folders"].items():
                (draft / str(index)).symlink_to(photos.folder(entry["dataset"]) / "test" / name)
    return folder


def panel(pattern: str = "", listing: str = "panel") -> list[Case]:
    root, cases = common.material("panel"), []
    for entry in json.loads((root / f"{listing}.json").read_text()):
        if not re.search(pattern, f"panel-{entry['name']}"):
            continue
        options = {key: entry[key] for key in ("mean", "std", "size", "channels")}
        options |= {"arch": f"{root / 'nets.py'}:{entry['factory']}"} if entry["factory"] else {}
        targets = [None if entry["target"] == "all-to-all" else entry["target"]] if entry["backdoored"] else []
        triggers = [root / entry["trigger_file"]] if targets else []
        family = "panel" if targets else CLEAN
        name, path = f"panel-{entry['name']}", root / entry["file"]
        figures = entry["accuracy"], entry["attack_success"]
        folder = _photographs(entry) if "class_folders" in entry else None
        case = Case(name, path, options, entry["dataset"], family, targets, triggers, *figures, folder=folder)
        cases.append(replace(case, source=entry.get("source")))
    return cases
