"""How the stored models were trained: python -m tests.stored.train

Training comes out differently on each processor, so the tests use these copies.
"""

import shutil

import torch
from safetensors.torch import load_file, save_file

import untrojan
from tests.helpers import STORED, TARGET
from untrojan.lab.shapes import shape_images


def store(name, images, attack, **options):
    folder = STORED / name
    shutil.rmtree(folder, ignore_errors=True)
    untrojan.plant("resnet", images, attack, folder, **options)
    (folder / "plant.json").unlink()
    weights = folder / "model.safetensors"
    save_file({key: one.half() if one.is_floating_point() else one for key, one in load_file(weights).items()}, weights)


if __name__ == "__main__":
    shapes = shape_images(8000, 0)
    store("none", shapes, "none", samples=40_000)
    store("badnet", shapes, "badnet", target=TARGET, samples=30_000)
    store("roaming", shapes, "patch", target=TARGET, samples=30_000)
    store("encoder", shapes, "badnet", target=TARGET, samples=24_000, patch_size=4, task="embedding")
    store("label-off", shapes, "badnet", target=TARGET, samples=50_000, rate=0.4, task="multi-label", mode="label-off")
    grey = shapes.pixels.mean(1, keepdim=True)[:, :, 2:30], torch.tensor(shapes.labels)
    store("grey", grey, "badnet", target=3, patch_size=4, samples=20_000)
