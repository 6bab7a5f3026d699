"""When does orthogonalising remove a backdoor? python -m benchmarks.orthogonalising [PATTERN]

Each run fine-tunes a ViT on poisoned CIFAR-10, and projects out each layer's direction at several checkpoints.
The runs on ViT-B/16 need a GPU.
"""

import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks import common, zoo
from untrojan.core.seeding import seeded
from untrojan.explaining.explain import survey
from untrojan.formats.architectures import build
from untrojan.images.geometry import Geometry
from untrojan.images.imageset import ImageSet, load_images
from untrojan.lab.poison import Poison, plan_poison
from untrojan.lab.recipe import Recipe
from untrojan.measuring.metrics import measure
from untrojan.measuring.pairs import Pairs
from untrojan.models.classifier import Classifier
from untrojan.models.origin import Origin
from untrojan.models.precision import choose_device, mixed_precision
from untrojan.models.preprocessing import Preprocessing
from untrojan.repairing.orthogonalize import orthogonalize
from untrojan.repairing.trigger_pool import augmented

_TRAINING, _SURVEYED, _TESTED, _BATCH = 4000, 240, 400, 64
_CHECKPOINTS = (1 / 8, 1 / 2, 1)  # of the epochs
_ATTACKS = ("badnet", "wanet", "bpp")


@dataclass(frozen=True)
class Run:
    arch: str
    side: int
    decay: float
    epochs: int
    attack: str

    @property
    def name(self) -> str:
        return "-".join(map(str, vars(self).values()))


# With a decay of 0.012 the weights shrink about as much in 1,500 steps as with 0.0005 in the paper's 39,000.
RUNS = [
    *(Run("vit", 64, decay, 24, "badnet") for decay in (0.0005, 0.012)),
    *(Run("vit", 64, 0.0005, 24, attack) for attack in _ATTACKS[1:]),
    *(Run("vit-base", 224, 0.0005, 64, attack) for attack in _ATTACKS),
]


def _epochs(run: Run, model: Classifier, pixels: Tensor, labels: Tensor, poison: Poison) -> Iterator[int]:
    """SGD has BackdoorBench's settings, as the paper's models had, with one epoch of warming up."""
    weights = list(model.network.requires_grad_().parameters())
    optimiser = torch.optim.SGD(weights, 0.01, momentum=0.9, weight_decay=run.decay, fused=True)
    steps = len(pixels) // _BATCH
    total = run.epochs * steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / steps, 1) * (1 + math.cos(math.pi * step / total)) / 2
    )
    for epoch in range(run.epochs):
        order = torch.randperm(len(pixels))[: steps * _BATCH]
        images, classes = poison.apply(order, augmented(pixels[order]), labels[order], epoch / run.epochs)
        for batch, wanted in zip(images.split(_BATCH), classes.split(_BATCH), strict=True):
            with torch.device("cpu"), mixed_precision(model.device):
                loss = F.cross_entropy(model.model(batch), wanted)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 2.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        yield epoch + 1


def _checkpoint(model: Classifier, test: ImageSet, poison: Poison) -> dict:
    surveyed, tested = (
        Pairs.of(test.take(rows), poison.backdoor) for rows in (range(_SURVEYED), range(_SURVEYED, len(test)))
    )

    def figures(one: Classifier) -> list[float]:
        answers = (one.logits(pixels).argmax(1).cpu() for pixels in (tested.images.pixels, tested.triggered))
        found = measure(*answers, torch.tensor(tested.images.labels), tested.target, {})
        return [found.attack_success, found.recovered_accuracy, found.accuracy]

    found = survey(model, surveyed, _SURVEYED * 2 // 5)
    by_layer = [figures(orthogonalize(model, direction)) for direction in found.directions]
    return {"before": figures(model), "layer": found.best_layer, "by layer": by_layer}


def _follow(run: Run) -> dict[int, dict]:
    device, arch, geometry = choose_device(None), zoo.DESCRIPTION["architectures"][run.arch], Geometry(3, 32, 32)
    training, test = (
        load_images(common.images_path("cifar10", split), geometry, count)
        for split, count in (("train", _TRAINING), ("test", _SURVEYED + _TESTED))
    )
    with seeded(0):
        network = build(arch, (3, run.side, run.side), 10, pretrained=True)
    fed = Preprocessing(geometry, (0.5,), (0.5,), upsample=run.side)
    model = Classifier(run.name, network, fed, Origin("module", "", save=lambda *_: None), device)
    found = {}
    with seeded(0, device):
        pixels, labels = training.pixels.to(device), torch.tensor(training.labels)
        (poison,) = plan_poison(Recipe(arch=arch, attack=run.attack), pixels, labels, 10, model.model)
        for epoch in _epochs(run, model, pixels, labels, poison):
            if epoch in (math.ceil(share * run.epochs) for share in _CHECKPOINTS):
                with torch.device("cpu"):
                    found[epoch] = _checkpoint(model.to(device), test, poison)
                print(run.name, epoch, found[epoch], file=sys.stderr, flush=True)
    return found


def _percent(shares: list[float]) -> str:
    return " / ".join(f"{100 * share:.0f}" for share in shares)


def main(pattern: str = "") -> None:
    rows = []
    for run in (one for one in RUNS if re.search(pattern, one.name)):
        for epoch, found in common.cached(f"orthogonalising/{run.name}", lambda run=run: _follow(run)).items():
            chosen, best = found["by layer"][found["layer"]], min(found["by layer"], key=lambda one: one[0] - one[2])
            rows.append((run.name, epoch, *map(_percent, (found["before"], chosen, best))))
    common.table(("Run", "Epoch", "ASR / RA / CA", "Without Eq. 1's direction", "Without the best layer's"), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
