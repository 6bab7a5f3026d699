"""What `none-found` is worth for this model: plant backdoors in copies of it, and see whether the scan finds them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from untrojan.core import progress
from untrojan.core.options import option
from untrojan.core.seeding import seeded
from untrojan.inversion.subject import is_small
from untrojan.lab.attacks import DRAWN
from untrojan.lab.implant import Implanted, Implanter
from untrojan.lab.names import AttackName
from untrojan.lab.recipe import Recipe
from untrojan.models.classifier import Classifier
from untrojan.results.scan import PLAIN_PATCH, ScanResult, SelfTest
from untrojan.triggers import Patch, Trigger

_ENOUGH = 3  # backdoors that took hold; a scan that misses each takes as long as the first one did
_COLOURS = ((1.0, 1.0, 1.0), (0.0, 0.0, 0.0), (1.0, 0.0, 0.0))
_VISIBLE, _NEARLY_ALL = 0.15, 0.95
_MISSED = (
    "The scan found nothing, but in its self-test it also missed a plain patch that was planted in a copy of this "
    "model; give more images of the model's own data, or try the thorough effort."
)
_UNTESTED = (
    "The scan found nothing, but its self-test could not plant a plain patch in a copy of this model, and so shows "
    "nothing; give more images, of all the model's classes."
)


def with_self_test(
    result: ScanResult, model: Classifier, pixels: Tensor, scan: Callable[[Classifier], ScanResult]
) -> ScanResult:
    """`scan` is the one that gave `result`. It is told nothing of what a copy holds."""
    if not (result.conditions and result.conditions.gradients):
        note = f"{option('self_test', True)} was left out: it needs gradients, and images that a scan can judge."
        return result.model_copy(update={"notes": [*result.notes, note]})
    with seeded(result.seed, model.device):
        implanter = Implanter(model.checked_on(pixels), pixels)
        triggers, targets = _triggers(model, implanter.trained), _targets(implanter, result)
    tests: list[SelfTest] = []
    for number, (attack, trigger) in enumerate(triggers.items()):
        if sum(one.took_hold for one in tests) == _ENOUGH:
            break
        progress.report(f"Self-test: {attack}", 0)
        with seeded(result.seed + number, model.device):
            copy = implanter.implant(trigger, target := targets[number % len(targets)])
        named = None if model.task == "embedding" else target
        tests.append(_outcome(attack, named, copy, scan(copy.model) if copy.took_hold else None))
    plain = next(one for one in tests if one.attack == PLAIN_PATCH)
    doubted = result.verdict == "none-found" and not plain.found
    verdict = {"verdict": "inconclusive", "reason": _MISSED if plain.took_hold else _UNTESTED} if doubted else {}
    return result.model_copy(update={"self_test": tests, **verdict})


def _outcome(attack: str, target: int | None, copy: Implanted, rescan: ScanResult | None) -> SelfTest:
    return SelfTest(
        attack=attack,
        took_hold=copy.took_hold,
        found=rescan is not None and any(one.target == target and one.mode != "label-off" for one in rescan.findings),
        target=target,
        success_rate=copy.success,
        agreement=copy.agreement,
        score=rescan.score if rescan else None,
    )


def _triggers(model: Classifier, pixels: Tensor) -> dict[str, Trigger]:
    """As `plant` draws them, and not as any search does. The last two are spares."""
    small, shorter = is_small(model), min(pixels.shape[2:])

    def drawn(attack: AttackName, share: float = 1, **more: Any) -> Trigger:
        recipe = Recipe(arch=model.name, attack=attack, patch_size=max(2, round(share * shorter)), **more)
        return DRAWN[attack](recipe, pixels).trigger

    strength = 1 if small else 0.5  # of the published one, which is for small images
    return {
        PLAIN_PATCH: _visible(drawn("badnet", 1 / 8), pixels),
        "stripes": drawn("sig").scaled(torch.full((1,), strength)),
        "blend": drawn("blended", variant=1, opacity=0.2 * strength),
        "sticker": drawn("patch", 1 / 6),
        "filter": drawn("filter"),
    }


def _visible(square: Trigger, pixels: Tensor) -> Patch:
    """In the first colour that shows on nearly all the images. Many have a white or a black background."""
    assert isinstance(square, Patch)
    colours = torch.tensor(_COLOURS)[:, : pixels.shape[1], None, None]
    patches = [replace(square, pattern=colour.expand_as(square.pattern)) for colour in colours]
    changes = torch.stack([(one(pixels) - pixels).abs().mean(1).sum((1, 2)) for one in patches]) / square.mask.sum()
    return patches[int((changes > _VISIBLE).float().mean(1).clamp(max=_NEARLY_ALL).argmax())]


def _targets(implanter: Implanter, result: ScanResult) -> list[int]:
    """In random order: those that the images show, and that have no finding already."""
    shown = implanter.objective.reached(implanter.outputs)[:, : implanter.original.classes].float().mean(0).tolist()
    flagged = {one.target for one in result.findings}
    free = [target for target in torch.randperm(len(shown)).tolist() if target not in flagged] or [0]
    return [target for target in free if 0 < shown[target] < 0.8] or free
