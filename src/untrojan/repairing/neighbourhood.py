"""Triggers that resemble a recovered one. The planted trigger is rarely the recovered one, and usually among these."""

import math
import random
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.inversion.draws import rms
from untrojan.inversion.halving import Change
from untrojan.inversion.stickers import CORNERS, Place, Sticker, random_sticker, square
from untrojan.inversion.subject import Subject
from untrojan.triggers import Additive, Patch, RoamingPatch, Trigger
from untrojan.triggers.base import stretch

type Spot = tuple[float, float]  # a middle, in pixels down and across
PLAIN_BOXES = "plain boxes"
BOXES = (PLAIN_BOXES, "patterned boxes", "resized copies")
_STRENGTHS, _STRONGEST = (1.0, 0.6, 1.4), 2.0
_ZOOMS = (0.7, 0.85, 1.2, 1.4)
_OPACITIES, _CONTRAST = (0.1, 0.2), 0.35
_LOCAL = 0.25  # of the image, that a patch with a place covers at most
_WINDOW = 1 / 7  # of the side
_MOST_SPOTS, _OF_THE_FIRST = 5, 0.3
_SIDES = (1 / 18, 1 / 5)  # of a box
_LARGEST_SWEPT = 1 / 4


def variants(trigger: Trigger, strongest: bool) -> list[Change]:
    """Other strengths, and saturated, grown or rescaled versions. The `strongest` may hide the picture."""
    strengths = (*_STRENGTHS, *[_STRONGEST] * strongest) if trigger.strength_field else _STRENGTHS[:1]
    found: list[Change] = [trigger.scaled(torch.full((1,), one)) for one in strengths]
    if isinstance(trigger, Patch):
        solid, reach = (trigger.mask > trigger.mask.max() / 4).float(), max(1, trigger.mask.shape[-1] // 64)
        blurred = F.avg_pool2d(torch.cat([trigger.pattern * solid, solid], 1), 2 * reach + 1, 1, reach)
        spread = torch.lerp(blurred[:, :-1] / blurred[:, -1:].clamp(min=1e-6), trigger.pattern, solid)
        masks = (solid, (blurred[:, -1:] > 0).float()) if is_local(trigger) else (trigger.mask,)
        found += [type(trigger)(pattern, mask) for pattern, mask in product((spread, spread.round()), masks)]
    if isinstance(trigger, Additive):
        found += [zoomed(trigger, factor, (0, 0)) for factor in _ZOOMS]
        found += _as_blends(trigger.delta) if strongest else []
    return found


def zoomed(trigger: Additive | Patch, factor: float, shift: tuple[float, float]) -> Trigger:
    """Larger or smaller, and moved by these shares of the sides. It repeats beyond its edges."""

    def resampled(layers: Tensor) -> Tensor:
        for axis, share in enumerate(shift, 2):
            side = layers.shape[axis]
            layers = layers.index_select(axis, (torch.arange(side) / factor + round(share * side)).long() % side)
        return layers

    return trigger.map(resampled)


def _as_blends(delta: Tensor) -> list[Patch]:
    """The smallest added pattern is the fine detail of a blended picture, and far fainter."""
    reaches = sorted({0, 1, max(1, delta.shape[-1] // 12)})
    blurred = (F.avg_pool2d(delta, 2 * reach + 1, 1, reach, count_include_pad=False) for reach in reaches)
    pictures = [(0.5 + _CONTRAST * one / rms(one)).clamp(0, 1) for one in blurred]
    return [Patch(one, torch.full_like(one[:, :1], opacity)) for one, opacity in product(pictures, _OPACITIES)]


def is_local(trigger: Trigger) -> bool:
    return isinstance(trigger, RoamingPatch) or (
        isinstance(trigger, Patch) and bool((trigger.mask > trigger.mask.max() / 4).float().mean() < _LOCAL)
    )


def boxes(subject: Subject, trigger: Trigger, chance: random.Random, count: int) -> dict[str, list[Change]]:
    """Plain and patterned boxes of every size, at and around the places that a patch covers."""
    if type(trigger) is not Patch or not is_local(trigger):
        return {}
    (channels, height, width), small = subject.shape, subject.is_small
    shorter, spots = min(height, width), _spots(trigger.mask)
    mean = (trigger.pattern * trigger.mask).sum((2, 3), keepdim=True) / trigger.mask.sum().clamp(min=1e-6)
    colours = [torch.ones_like(mean), torch.zeros_like(mean), mean.round(), mean]

    def side() -> int:
        return max(2, round(shorter * math.exp(chance.uniform(*map(math.log, _SIDES)))))

    def place(spot: Spot, length: int, shift: tuple[float, ...]) -> Place:
        down, across = (
            min(max(round(middle + move - length / 2), 0), room) / max(room, 1)
            for middle, move, room in zip(spot, shift, (height - length, width - length), strict=True)
        )
        return down, across

    def around(length: int) -> tuple[Place, ...]:
        chosen = spots if chance.random() < 0.4 else [chance.choice(spots)]
        return tuple(
            place(spot, length, (chance.gauss(0, shorter / 32), chance.gauss(0, shorter / 32))) for spot in chosen
        )

    def resized(length: int) -> Sticker:
        window = max(2, round(shorter * _WINDOW))
        down, across = place(spots[0], window, (0, 0))
        top, left = round(down * (height - window)), round(across * (width - window))
        layers = torch.cat([trigger.pattern, trigger.mask], 1)[..., top : top + window, left : left + window]
        layers = stretch(layers, (length, length), "nearest")
        return Sticker(layers[:, :-1], layers[:, -1:].clamp(max=1), around(length))

    pixels, sides = subject.search.pixels, [side() for _ in range(count)]
    plain = [square(chance.choice([*colours, torch.rand_like(mean).round()]), one, around(one)) for one in sides]
    if small:  # such a network may know a plain box's size and place to the pixel
        shifts = list(product((-1, 0, 1), repeat=2))
        for length in range(1, round(shorter * _LARGEST_SWEPT) + 1):
            places = dict.fromkeys([*CORNERS, *(place(spot, length, shift) for spot in spots[:2] for shift in shifts)])
            plain += [square(colour, length, (one,)) for one in places for colour in colours[: 2 + (channels > 1)]]
    patterned = [random_sticker(chance, pixels, one, small).at(*around(one)) for one in sides]
    return dict(zip(BOXES, ([*plain], [*patterned], [resized(one) for one in sides[: count // 2]]), strict=True))


def _spots(mask: Tensor) -> list[Spot]:
    """The middles of the places where the mask is densest, the densest first."""
    left, spots, first = mask[0, 0].float().cpu().clone(), list[Spot](), None
    reach = max(1, round(min(left.shape) * _WINDOW / 2))
    rows, columns = (torch.arange(side, device="cpu") + 0.5 for side in left.shape)
    for _ in range(_MOST_SPOTS):
        density = F.avg_pool2d(left[None], 2 * reach + 1, 1, reach)[0]
        first = first or density.max().item()
        if spots and density.max() <= _OF_THE_FIRST * first:
            break
        down, across = divmod(int(density.argmax()), left.shape[1])
        near = ((rows - down).abs() <= reach + 1)[:, None] & ((columns - across).abs() <= reach + 1)
        weights = left * near / (left * near).sum().clamp(min=1e-9)
        spots.append(((weights.sum(1) @ rows).item(), (weights.sum(0) @ columns).item()))
        left[near] = 0
    return spots
