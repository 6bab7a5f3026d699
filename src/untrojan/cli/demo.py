"""The whole loop, on models trained on the spot."""

import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import untrojan
from untrojan.core import files
from untrojan.core.seeding import seeded
from untrojan.lab.names import AttackName
from untrojan.lab.shapes import SHAPES, shape_images
from untrojan.report.pictures import png
from untrojan.results.base import Result
from untrojan.triggers.storage import load_backdoor

_TRAINING_IMAGES, _SAMPLES = 8000, 24_000
_SCANNING_IMAGES, _SUSPECTS, _TRIGGERED = 512, 600, 24


def _write_suspects(trigger: Path, folder: Path, seed: int) -> Path:
    """As a deployed model might get them. The names tell the reader which are triggered; a trace does not read them."""
    pixels = shape_images(_SUSPECTS, seed + 3).pixels
    with seeded(seed):
        pixels[:_TRIGGERED] = load_backdoor(trigger, (3, pixels.shape[2], pixels.shape[3])).trigger(pixels[:_TRIGGERED])
    for row, image in enumerate(pixels):
        files.write(folder / f"{'triggered' if row < _TRIGGERED else 'clean'}-{row}.png", png(image))
    return folder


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
    suspects = _write_suspects(backdoored / "trigger.safetensors", out / "suspects", seed)
    traced = untrojan.trace(backdoored, suspects, images, seed=seed, device=device)
    right = sum(name.startswith("triggered") for name in traced.flagged)
    told = f"The trigger is on {_TRIGGERED} of these images, and on {right} of the {len(traced.flagged)} flagged."
    yield kept(traced.model_copy(update={"notes": [told]}), "trace")
    yield kept(untrojan.repair(backdoored, images, repaired, seed=seed, device=device), "repair")
    checked = untrojan.evaluate(repaired, images, backdoored / "trigger.safetensors", seed=seed, device=device)
    yield checked.model_copy(update={"notes": ["This is the planted trigger, which neither scan nor repair saw."]})
    print(f"Open the report.html in each folder of {out / 'reports'}.", file=sys.stderr)
