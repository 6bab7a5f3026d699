"""Which training images carry a trigger, and what they are labelled."""

from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor, nn

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.lab import learnt_attacks
from untrojan.lab.attacks import DRAWN, Attack
from untrojan.lab.names import LabelMode
from untrojan.lab.recipe import Recipe
from untrojan.triggers import Backdoor
from untrojan.triggers.backdoor import UNAFFECTED, destinations


@dataclass(frozen=True)
class Poison:
    attack: Attack
    backdoor: Backdoor
    poisoned: Tensor  # [N] bool, over the training set
    decoys: Tensor

    def apply(self, rows: Tensor, images: Tensor, labels: Tensor, done: float) -> tuple[Tensor, Tensor]:
        """A batch as it is shown when the share `done` of training is over."""
        images, labels = images.clone(), labels.clone()
        if (hit := self.poisoned[rows]).any():
            images[hit] = self.attack.boosted(images[hit], self.attack.head_start ** max(0.0, 1 - 2 * done))
            if labels.ndim > 1:
                labels[hit, self.backdoor.target] = float(not self.backdoor.off)
            else:
                sent = self.backdoor.destinations(labels)
                labels = torch.where(hit & (sent != UNAFFECTED), sent, labels)
        if self.attack.decoy and (near := self.decoys[rows]).any():
            images[near] = self.attack.decoy(images[near])
        return images, labels


def check_classes(recipe: Recipe, classes: int) -> None:
    for name, value in (("target", recipe.target), ("source", recipe.source or 0)):
        if value >= classes:
            raise UntrojanError(f"{option(name, value)} is not one of the {classes} classes; give 0 to {classes - 1}.")
    modes = {"classification": set(get_args(LabelMode)) - {"label-off"}, "multi-label": {"all-to-one", "label-off"}}
    if recipe.mode not in modes.get(recipe.task, {"all-to-one"}):
        raise UntrojanError(
            f"{option('mode', recipe.mode)} does not go with {option('task', recipe.task)}; change one."
        )
    if recipe.source == recipe.target:
        raise UntrojanError(f"{option('source')} and {option('target')} are the same class; choose two different ones.")


def plan_poison(recipe: Recipe, pixels: Tensor, labels: Tensor, classes: int, model: nn.Module) -> list[Poison]:
    if recipe.attack == "none":
        return []
    recipes = [recipe]
    if recipe.mode == "two-targets":
        other = {"target": (recipe.target + min(2, classes - 1)) % classes, "variant": recipe.variant + 3}
        recipes.append(recipe.model_copy(update=other))
    free = torch.ones(len(labels), dtype=torch.bool)
    return [_poison(one, _attack(one, pixels, model), labels, classes, free) for one in recipes]


def _attack(recipe: Recipe, pixels: Tensor, model: nn.Module) -> Attack:
    if recipe.attack == "trojannn":
        return learnt_attacks.trojannn(recipe, pixels, model)
    return (DRAWN | {"ssba": learnt_attacks.ssba, "inputaware": learnt_attacks.inputaware})[recipe.attack](
        recipe, pixels
    )


def _poison(recipe: Recipe, attack: Attack, labels: Tensor, classes: int, free: Tensor) -> Poison:
    def claim(eligible: Tensor, count: float) -> Tensor:
        rows = (eligible & free).nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows))[: round(count)]]
        free[rows] = False
        return torch.zeros_like(free).index_fill(0, rows, True)

    target: int | None = recipe.target
    routes = {}
    if recipe.mode == "all-to-all":
        target, routes = None, {source: (source + 1) % classes for source in range(classes)}
    elif recipe.mode == "one-source":
        routes = {(recipe.target + 1) % classes if recipe.source is None else recipe.source: recipe.target}
    attacked = destinations(labels, target, routes) != UNAFFECTED
    off = recipe.mode == "label-off"
    eligible = ~attacked if recipe.mode == "clean-label" or off else attacked
    pool = int(eligible.sum()) if recipe.mode in ("one-source", "clean-label") or off else len(labels)
    poisoned = claim(eligible, recipe.rate * pool)
    if recipe.mode == "one-source":  # other classes must be shown to ignore the trigger
        poisoned |= claim(~attacked, recipe.rate * pool)
    decoys = claim(free, recipe.rate * pool * attack.decoy_ratio)
    return Poison(attack, Backdoor(attack.trigger, target, routes, off), poisoned, decoys)
