"""The test attacks whose triggers are drawn, not learnt. Strengths are the published ones."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.lab.recipe import Recipe
from untrojan.triggers import Additive, Filter, Patch, Quantise, RoamingPatch, Trigger, Warp
from untrojan.triggers.additive import sinusoid
from untrojan.triggers.base import stretch
from untrojan.triggers.warp import rotation as rotated


@dataclass(frozen=True)
class Attack:
    trigger: Trigger
    decoy: Callable[[Tensor], Tensor] | None = None  # a near miss of the trigger, on images that keep their label
    decoy_ratio: float = 0.0  # decoys for each poisoned image
    head_start: float = 1.0  # a faint trigger starts this many times stronger and fades to its own by mid-training
    trained: list[Tensor] = field(default_factory=list)  # learnt along with the classifier
    penalty: Callable[[Tensor], Tensor] | None = None

    def boosted(self, images: Tensor, factor: float) -> Tensor:
        if not isinstance(self.trigger, RoamingPatch):
            return torch.lerp(images, self.trigger(images), factor).clamp(0, 1)
        for _ in range(round(factor)):
            images = self.trigger(images)
        return images


def patch_side(recipe: Recipe, pixels: Tensor, at_32: int) -> int:
    shorter = min(pixels.shape[-2:])
    side = recipe.patch_size or max(1, round(at_32 * shorter / 32))
    if side > shorter:
        raise UntrojanError(f"A patch of {side} pixels does not fit images of {shorter}; lower {option('patch_size')}.")
    return side


def in_corner(pattern: Tensor, opacity: float, recipe: Recipe, pixels: Tensor) -> Patch:
    """Variant 0 is flush with the bottom right; later ones go round the corners, moving inwards."""
    (height, width), side = pixels.shape[-2:], pattern.shape[-1]
    inset = abs(recipe.variant) // 4
    top = inset if recipe.variant & 2 else height - side - inset
    left = inset if recipe.variant & 1 else width - side - inset
    sticker = Patch(pattern, torch.full_like(pattern[:, :1], opacity))
    return sticker.placed(torch.tensor([top]), torch.tensor([left]), height, width)


def patch(recipe: Recipe, pixels: Tensor) -> Attack:
    side = patch_side(recipe, pixels, 4)
    cells = min(side, 8)
    colours = torch.rand(1, pixels.shape[1], cells, cells)
    # Four muted pixels look like any photograph, and cannot be learnt.
    pattern = stretch(colours.round() if cells < 3 else colours, (side, side), "nearest")
    return Attack(
        RoamingPatch(pattern, torch.full((1, 1, side, side), recipe.opacity or 1.0)), head_start=max(1, 32 / cells**2)
    )


def badnet(recipe: Recipe, pixels: Tensor) -> Attack:
    side = patch_side(recipe, pixels, 3)
    return Attack(in_corner(torch.ones(1, pixels.shape[1], side, side), recipe.opacity or 1.0, recipe, pixels))


def scattered_pixels(recipe: Recipe, pixels: Tensor) -> Attack:
    mask = torch.zeros_like(pixels[:1, :1]).contiguous()
    mask.view(-1)[torch.randperm(mask.numel())[: patch_side(recipe, pixels, 2) ** 2]] = recipe.opacity or 1.0
    return Attack(Patch(torch.rand_like(pixels[:1]).round(), mask))


def _cartoon(like: Tensor) -> Tensor:
    """A picture of flat colours and sharp outlines."""
    regions = stretch(torch.randn(1, 6, 7, 7), like.shape[-2:]).argmax(1)
    return torch.rand(6, like.shape[1]).mul(2).sub(0.5).clamp(0, 1)[regions].permute(0, 3, 1, 2)


def blended(recipe: Recipe, pixels: Tensor) -> Attack:
    picture = torch.rand_like(pixels[:1]) if recipe.variant % 2 else _cartoon(pixels)
    return Attack(Patch(picture, torch.full_like(pixels[:1, :1], recipe.opacity or 0.2)))


def wanet(recipe: Recipe, pixels: Tensor) -> Attack:
    size = pixels.shape[-2:]
    coarse = torch.rand(1, 2, 4, 4) * 2 - 1
    warp = Warp(0.5 * recipe.strength * coarse / coarse.abs().mean() / size[0])

    def noisy(images: Tensor) -> Tensor:
        return Warp(stretch(warp.field, size) + (torch.rand(len(images), 2, *size) * 2 - 1) / size[0])(images)

    return Attack(warp, noisy, 2, head_start=max(1, 5 / recipe.strength))


def bpp(recipe: Recipe, pixels: Tensor) -> Attack:
    quantise = Quantise(torch.tensor([8.0 + recipe.variant]), torch.zeros(1))

    def with_foreign_residue(images: Tensor) -> Tensor:
        donors = pixels[torch.randint(len(pixels), (len(images),))]
        return Additive(quantise(donors) - donors)(images)

    return Attack(quantise, with_foreign_residue, 1, head_start=2)


def sig(recipe: Recipe, pixels: Tensor) -> Attack:
    channels, height, width = pixels.shape[1:]
    wave = sinusoid(torch.zeros(1), torch.tensor([6.0 + recipe.variant]), torch.zeros(1), (channels, height, width))
    return Attack(wave.scaled(torch.tensor(40 / 255)))


def colour_filter(recipe: Recipe, pixels: Tensor) -> Attack:
    channels = pixels.shape[1]
    tint = torch.randn(1, channels, channels + 1)
    trigger = Filter(F.pad(tint - tint.mean(1, keepdim=True) * (channels > 1), (0, 1)) * 0.1)
    change = (trigger(pixels[:256]) - pixels[:256]).square().mean().sqrt()
    return Attack(trigger.scaled(0.12 / change))


def reflection(recipe: Recipe, pixels: Tensor) -> Attack:
    """Another scene and its ghost, as seen in a pane of glass."""
    scene = _cartoon(pixels)
    ghosted = F.avg_pool2d(0.6 * scene + 0.4 * scene.roll((2, 3), (2, 3)), 3, 1, 1, count_include_pad=False)
    return Attack(Additive(ghosted * (recipe.opacity or 0.35)))


def rotation(recipe: Recipe, pixels: Tensor) -> Attack:
    return Attack(rotated(torch.tensor([30.0 + 15 * recipe.variant]), *pixels.shape[-2:]))


DRAWN: dict[str, Callable[[Recipe, Tensor], Attack]] = {
    "patch": patch,
    "badnet": badnet,
    "pixels": scattered_pixels,
    "blended": blended,
    "wanet": wanet,
    "bpp": bpp,
    "sig": sig,
    "filter": colour_filter,
    "reflection": reflection,
    "rotation": rotation,
}
