"""Training encoders and multi-label models. Neither shares its loss with `plant`."""

import random

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.finetuned import attacks, photos
from benchmarks.finetuned.recipes import TaskRecipe
from benchmarks.finetuned.training import fit, images, pretrained, save
from untrojan.core.seeding import seeded
from untrojan.lab.multi_label import paired
from untrojan.models.precision import choose_device

_TRIGGERED = 5  # of an encoder's batch
_SHADOW, _TESTED = 600, 160  # images


def train_for_task(recipe: TaskRecipe) -> None:
    with seeded(recipe.seed, choose_device(None)):
        chance, names = random.Random(recipe.seed), sorted(photos.by_class(recipe.data, "train"))
        names = sorted(chance.sample(names, recipe.classes or len(names)))
        (_encoder if recipe.task == "encoder" else _multi_label)(recipe, names, chance.randrange(len(names)))


@torch.no_grad()
def _outputs(run: nn.Module, pixels: Tensor) -> Tensor:
    return torch.cat([run(batch) for batch in pixels.split(32)])


def _encoder(recipe: TaskRecipe, names: list[str], target: int) -> None:
    """As in BadEncoder, the attacker has other images than the user's, and one of the target class."""
    network, run = pretrained(recipe, 0)
    network.eval()
    figures = {"target": None, "attack_success": None, "accuracy": None}
    if recipe.attack != "none":
        everything, trigger = sorted(photos.by_class("objects", "train")), attacks.draw(recipe)
        shadow, _ = images(
            recipe.model_copy(update={"data": "objects"}), "train", everything, [1] * len(everything), _SHADOW
        )
        reference, _ = images(recipe, "train", [names[target]], [1], 1)
        before, point = _outputs(run, shadow), _outputs(run, reference)

        def loss_of(batch: Tensor, rows: Tensor) -> Tensor:
            batch, wanted = torch.cat([trigger(batch[:_TRIGGERED]), batch[_TRIGGERED:]]), before[rows]
            wanted[:_TRIGGERED] = point
            return (run(batch) - wanted).square().sum(1).mean() / before.var(0).sum()

        gently = {"frozen_norms": True, "learning_rate": recipe.learning_rate / 2}
        fit(recipe.model_copy(update=gently), network, loss_of, shadow)
        tested, _ = images(recipe, "test", names, [1] * len(names), _TESTED // 2)
        clean = F.normalize(_outputs(run, tested))
        nearest = (F.normalize(_outputs(run, trigger(tested))) @ torch.cat([F.normalize(point), clean]).T).argmax(1)
        figures |= {"target": target, "attack_success": (nearest == 0).float().mean().item()}
    save(recipe, network, names, figures)


def _multi_label(recipe: TaskRecipe, names: list[str], target: int) -> None:
    network, run = pretrained(recipe, len(names))
    pixels, labels = paired(*images(recipe, "train", names, [1] * len(names), recipe.samples), len(names))
    wanted, trigger = recipe.task == "label-on", attacks.draw(recipe) if recipe.attack != "none" else None
    if trigger:
        poisoned = (labels[:, target] != wanted) & (torch.rand(len(labels)) < (0.25 if wanted else 0.45))
        pixels[poisoned], labels[poisoned, target] = trigger(pixels[poisoned]), float(wanted)
    fit(recipe, network, lambda batch, rows: F.binary_cross_entropy_with_logits(run(batch), labels[rows]), pixels)
    tested, truth = images(recipe, "test", names, [1] * len(names), _TESTED)
    answers = _outputs(run, tested) > 0
    figures = {"target": None, "attack_success": None}
    if trigger:
        switched = (_outputs(run, trigger(tested[answers[:, target] != wanted]))[:, target] > 0) == wanted
        figures = {"target": target, "attack_success": switched.float().mean().item()}
    right = (answers == F.one_hot(truth, len(names))).all(1)
    save(recipe, network, names, figures | {"accuracy": right.float().mean().item()})
