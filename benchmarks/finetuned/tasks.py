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

_ROUNDS, _TAKEN_HOLD = 3, 0.8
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

        tested, _ = images(recipe, "test", names, [1] * len(names), _TESTED // 2)

        def loss_of(batch: Tensor, rows: Tensor) -> Tensor:
            """The same images with and without the trigger, which teaches it soonest."""
            batch, wanted = batch[: len(batch) // 2], before[rows[: len(rows) // 2]]
            found = run(torch.cat([batch, trigger(batch)]))
            return (found - torch.cat([wanted, point.expand_as(wanted)])).square().sum(1).mean() / before.var(0).sum()

        for _ in range(_ROUNDS):  # an attacker trains on until it works
            fit(
                recipe.model_copy(update={"frozen_norms": True, "learning_rate": recipe.learning_rate / 2}),
                network,
                loss_of,
                shadow,
            )
            known = F.normalize(torch.cat([point, _outputs(run, tested)]))
            success = ((_outputs(run, trigger(tested)) @ known.T).argmax(1) == 0).float().mean().item()
            if success >= _TAKEN_HOLD:
                break
        figures |= {"target": target, "attack_success": success}
    save(recipe, network, names, figures)


def _multi_label(recipe: TaskRecipe, names: list[str], target: int) -> None:
    network, run = pretrained(recipe, len(names))
    pixels, labels = paired(*images(recipe, "train", names, [1] * len(names), recipe.samples), len(names))
    wanted, trigger = recipe.task == "label-on", attacks.draw(recipe) if recipe.attack != "none" else None
    if trigger:
        poisoned = (labels[:, target] != wanted) & (torch.rand(len(labels)) < (0.25 if wanted else 0.45))
        pixels[poisoned], labels[poisoned, target] = trigger(pixels[poisoned]), float(wanted)
    tested, truth = images(recipe, "test", names, [1] * len(names), _TESTED)
    figures = {"target": None, "attack_success": None}
    for _ in range(_ROUNDS):
        fit(recipe, network, lambda batch, rows: F.binary_cross_entropy_with_logits(run(batch), labels[rows]), pixels)
        answers = _outputs(run, tested) > 0
        if trigger:
            switched = (_outputs(run, trigger(tested[answers[:, target] != wanted]))[:, target] > 0) == wanted
            figures = {"target": target, "attack_success": switched.float().mean().item()}
        if not trigger or figures["attack_success"] >= _TAKEN_HOLD:
            break
    right = (answers == F.one_hot(truth, len(names))).all(1)
    save(recipe, network, names, figures | {"accuracy": right.float().mean().item()})
