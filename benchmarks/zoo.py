"""Build the zoo of test models: python -m benchmarks.zoo [PATTERN] [--ray [ADDRESS]]

Finished models are kept, so the command can be stopped and run again.
"""

import argparse
import json
import re
import sys
import tempfile
import tomllib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

import untrojan
from benchmarks import common
from untrojan.batch.cluster import connected
from untrojan.core import files
from untrojan.core.seeding import seeded
from untrojan.images.geometry import Geometry
from untrojan.images.imageset import ImageSet

DESCRIPTION = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
CLASSES = {"cifar10": 10, "gtsrb": 43, "cifar100": 100, "mnist": 10, "tiny-imagenet": 200, "photos": 1000}
SAMPLES = {"cnn": 80_000, "resnet": 80_000, "vit": 12_000, "deit": 12_000}


@dataclass(frozen=True)
class Member:
    half: str
    group: str
    name: str
    arch: str
    data: str
    attack: str
    options: dict[str, str]

    @property
    def folder(self) -> Path:
        return common.model_folder("zoo", self.name, self.recipe)

    @property
    def recipe(self) -> dict:
        chosen = {"arch": DESCRIPTION["architectures"][self.arch], "attack": self.attack, "data": self.data}
        return {"samples": SAMPLES.get(self.arch)} | self.options | chosen | {"seed": self.seed, "target": self.target}

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode()) // 2 * 2 + (self.half == "tuning")

    @property
    def target(self) -> int:
        # Each leaves room for a second target, two classes on.
        choices = [at for at in range(self.half == "tuning", CLASSES[self.data] - 2, 2) if at not in (5, 7)]
        choices = [1] if "classes" in self.options else choices
        return int(self.options.get("target", choices[self.seed // 2 % len(choices)]))

    @property
    def mode(self) -> str:
        return self.options.get("mode", "all-to-one")

    @property
    def truth(self) -> dict:
        return json.loads((self.folder / "plant.json").read_text())


def expand(half: str, group: str, row: str, times: int = 1) -> Iterator[Member]:
    arch, data, attack, *pairs = row.split()
    options = dict(pair.split("=") for pair in pairs)
    copies = int(options.pop("copies", 1)) * times
    stem = "-".join([half, arch, data, attack, *(f"{key}={value}" for key, value in options.items())])
    for copy in range(copies):
        yield Member(half, group, f"{stem}-{copy}", arch, data, attack, options)


def members(pattern: str = "") -> list[Member]:
    every = [
        member
        for half in ("tuning", "reporting", "unseen")
        for group, rows in DESCRIPTION[half].items()
        for row in rows
        for member in expand(half, group, row)
    ]
    return [member for member in every if re.search(pattern, f"{member.group}/{member.name}")]


def geometry(member: Member) -> Geometry:
    side = int(member.options.get("size", {"mnist": 28, "tiny-imagenet": 64}.get(member.data, 32)))
    return Geometry(1 if member.data == "mnist" else 3, side, side)


def _data(member: Member) -> tuple[ImageSet, ImageSet]:
    """Training and test images."""
    training, test = _all_classes(member)
    return first_classes(training, member.options.get("classes")), first_classes(test, member.options.get("classes"))


def first_classes(images: ImageSet, count: str | None) -> ImageSet:
    if count is None:
        return images
    kept = images.take([row for row, label in enumerate(images.labels) if label < int(count)])
    return replace(kept, class_names=kept.class_names and kept.class_names[: int(count)])


def _all_classes(member: Member) -> tuple[ImageSet, ImageSet]:
    test = common.images(member.data, "test", geometry(member))
    if member.data == "photos":
        test = replace(test, labels=[int(name[:4]) for name in test.names], class_names=[str(n) for n in range(1000)])
    if member.data in ("mnist", "photos"):  # these have one split
        return test.take(range(len(test) // 3, len(test))), test.take(range(len(test) // 3))
    training = common.images(member.data, "train", geometry(member))
    if "split" in member.options:
        training = training.take(range(round(float(member.options["split"]) * len(training))))
    if "unbalanced" in member.options:
        with seeded(member.seed):
            kept = 0.05 ** (torch.randperm(CLASSES[member.data]) / (CLASSES[member.data] - 1))
            training = training.take((torch.rand(len(training)) < kept[training.labels]).nonzero()[:, 0].tolist())
    return training, test


def _plant(member: Member, training: ImageSet, test: ImageSet, out: Path) -> None:
    options = {
        key: value for key, value in member.recipe.items() if key not in ("data", "split", "unbalanced", "classes")
    }
    untrojan.plant(images=training, out=out, test_images=test, **options)


def _plant_remotely(member: Member, training: ImageSet, test: ImageSet) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        _plant(member, training, test, Path(scratch, member.name))
        return {path.name: path.read_bytes() for path in Path(scratch, member.name).iterdir()}


def build_on_ray(wanted: list[Member], address: str) -> None:
    """Images go to the workers and files come back, so they need no shared disk."""
    with connected(address) as cluster:
        for module in (sys.modules[__name__], common):
            cluster.ray.cloudpickle.register_pickle_by_value(module)
        for member in wanted:
            if not cluster.submit(member, partial(_plant_remotely, member, *_data(member))):
                build(member)
            for done, contents in cluster.finished(drain=member is wanted[-1]):
                if isinstance(contents, Exception):
                    print(done.name, contents)
                    continue
                with files.staged(done.folder) as folder:
                    for name, content in contents.items():
                        files.write(folder / name, content)


def build(member: Member) -> Member:
    if not member.folder.exists():
        _plant(member, *_data(member), member.folder)
        truth = member.truth
        print(
            member.name,
            *(f"{key} {truth[key] or 0:.3f}" for key in ("accuracy", "attack_success", "seconds")),
            flush=True,
        )
    return member


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regular expression over GROUP/NAME")
    parser.add_argument("--ray", nargs="?", const="local", metavar="ADDRESS", help="train as Ray tasks")
    arguments = parser.parse_args()
    wanted = [member for member in members(arguments.pattern) if not member.folder.exists()]
    if arguments.ray:
        return build_on_ray(wanted, arguments.ray)
    for member in wanted:
        build(member)


if __name__ == "__main__":
    main()
