"""The whole loop, on models trained on the spot."""

import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import untrojan
from untrojan.core import files
from untrojan.lab.names import AttackName
from untrojan.lab.shapes import SHAPES, shape_images
from untrojan.report.pictures import png
from untrojan.results.base import Result

_TRAINING_IMAGES, _SAMPLES = 8000, 24_000
_SCANNING_IMAGES = 512


def run_demo(out: Path, seed: int, device: str | None) -> Iterator[Result]:
    if out.exists() and any(out.iterdir()):  # an earlier run is kept
        out = next(folder for run in count(2) if not (folder := out / f"run-{run}").exists())
    training, unseen = shape_images(_TRAINING_IMAGES, seed), shape_images(_SCANNING_IMAGES, seed + 2)
    images, clean, backdoored, repaired = (out / name for name in ("images", "clean", "backdoored", "repaired"))
    for name, label, pixels in zip(unseen.names, unseen.labels, unseen.pixels, strict=True):
        files.write(images / SHAPES[int(str(label))] / f"{name}.png", png(pixels))

    def kept(result: Result, name: str) -> Result:
        result.save(out / "reports" / name)
        return result

    attacks: dict[Path, AttackName] = {clean: "none", backdoored: "patch"}
    for model, attack in attacks.items():
        yield untrojan.plant("resnet", training, attack, model, target=4, samples=_SAMPLES, seed=seed, device=device)
    for model in (clean, backdoored):
        yield kept(untrojan.scan(model, images, seed=seed, device=device), f"scan-{model.name}")
    recovered = out / "reports" / "scan-backdoored" / "trigger.safetensors"
    yield kept(untrojan.explain(backdoored, images, recovered, seed=seed, device=device), "explain")
    yield kept(untrojan.repair(backdoored, images, repaired, seed=seed, device=device), "repair")
    checked = untrojan.evaluate(repaired, images, backdoored / "trigger.safetensors", seed=seed, device=device)
    yield checked.model_copy(update={"notes": ["This is the planted trigger, which neither scan nor repair saw."]})
    print(f"Open the report.html in each folder of {out / 'reports'}.", file=sys.stderr)
