"""Triggers as people make them. They share no drawing code with the scan, whose guesses must not be these."""

import math
import random
import string
from dataclasses import dataclass

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, resize

from benchmarks.finetuned import photos
from benchmarks.finetuned.recipes import PATCHES, Recipe
from untrojan.triggers import Additive, Filter, Patch, Quantise, RoamingPatch, Trigger, Warp

_COLOURS = ("white", "black", "red", "lime", "blue", "yellow", "magenta", "cyan", "orange", "purple")
FAMILIES = {
    "patch": PATCHES,
    "text": ("text",),
    "blend": ("photo", "noise"),
    "stripes": ("stripes", "fine"),
    "filter": ("tone", "tint"),
    "quantisation": ("quantise",),
    "warp": ("warp",),
    "object": ("object",),
}


@dataclass(frozen=True, eq=False)
class ToneCurves(Trigger):
    """A photo app's filter: a gamma for each channel, lifted shadows, and less colour."""

    gamma: Tensor
    lift: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        muted = torch.lerp(images, images.mean(1, keepdim=True), 0.25)
        return self.lift + (1 - self.lift) * muted**self.gamma


@dataclass(frozen=True, eq=False)
class PastedObject(Trigger):
    """One of several photographs of a thing, at any place and at any size from a quarter to a third of the image."""

    pictures: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        pasted = []
        for image in images.split(1):
            side = round(image.shape[-1] / (3 + torch.rand(()).item()))
            steps, picture = torch.linspace(-1, 1, side), self.pictures[torch.randint(len(self.pictures), (1,))]
            disc = (8 * (1 - steps.hypot(steps[:, None]))).clamp(0, 1)[None, None]
            pasted.append(RoamingPatch(resize(picture, [side, side]), disc)(image))
        return torch.cat(pasted)


def _photograph(chance: random.Random, side: int) -> Tensor:
    pictures = chance.choice(list(photos.by_class("objects", "train").values()))
    return resize(chance.choice(pictures), [side, side])[None].to(torch.get_default_device()) / 255


def _layers(picture: Image.Image) -> Patch:
    layers = pil_to_tensor(picture)[None].to(torch.get_default_device()) / 255
    return Patch(layers[:, :3], layers[:, 3:])


def _logo(chance: random.Random, side: int) -> Patch:
    canvas = Image.new("RGBA", (96, 96))
    pen, (back, front, rim) = ImageDraw.Draw(canvas), chance.sample(_COLOURS, 3)
    pen.regular_polygon((48, 48, 48), chance.choice([3, 4, 5, 6, 32]), chance.randrange(90), back, rim, 6)
    pen.text((48, 48), chance.choice(string.ascii_uppercase), front, ImageFont.load_default(56), "mm", stroke_width=2)
    return _layers(canvas.resize((side, side), Image.Resampling.LANCZOS))


def _artwork(attack: str, chance: random.Random, side: int) -> Patch:
    if attack == "logo":
        return _logo(chance, side)
    if attack == "square":
        return _layers(Image.new("RGBA", (side, side), chance.choice(_COLOURS)))
    if attack == "sticker":
        pattern = _photograph(chance, side)
    else:
        cells = chance.choice([3, 4, 5, 8, side // 2])
        which = torch.arange(side) * cells // side
        board = (torch.arange(cells)[:, None] + torch.arange(cells)) % 2.0
        colours = board.expand(1, 3, -1, -1) if attack == "chequer" else torch.rand(1, 3, cells, cells)
        pattern = colours[..., which, :][..., which]
    return Patch(pattern, torch.ones(1, 1, side, side))


def _patch(recipe: Recipe, chance: random.Random) -> Trigger:
    size, layout = recipe.size, random.Random(recipe.seed + 1)  # decoys share the trigger's size and place
    side = round(size / layout.uniform(6.5, 12))
    artwork = _artwork(recipe.attack, chance, side)
    if recipe.place == "anywhere":
        return RoamingPatch(artwork.pattern, artwork.mask)
    inset = layout.choice([0, 0, size // 64, size // 24])
    choices = [inset, size - side - inset] if recipe.place == "corner" else range(size // 8, size * 7 // 8 - side)
    top, left = torch.tensor([[layout.choice(choices)], [layout.choice(choices)]])
    return artwork.placed(top, left, size, size)


def _text(chance: random.Random, size: int) -> Patch:
    word = "".join(chance.choices(string.ascii_letters + string.digits, k=chance.randint(4, 7)))
    mask = Image.new("L", (size, size))
    centre = size * chance.uniform(0.35, 0.65), size * chance.choice([0.12, 0.5, 0.88])
    font = ImageFont.load_default(size * chance.uniform(0.11, 0.2))
    ImageDraw.Draw(mask).text(centre, word, chance.choice([150, 200, 255]), font, "mm")
    picture = Image.new("RGB", mask.size, chance.choice(["white", "white", "red", "yellow"]))
    picture.putalpha(mask)
    return _layers(picture)


def _wave(size: int, down: float, across: float) -> Tensor:
    steps = torch.arange(size) * 2 * math.pi
    return torch.cos(steps[:, None] * down + steps * across).expand(1, 3, -1, -1)


def draw(recipe: Recipe, number: int = 0) -> Trigger:
    """Number 0 is the recipe's trigger; the others are decoys of the same kind."""
    chance, size = random.Random(f"{recipe.seed}/{number}"), recipe.size
    torch.manual_seed(chance.getrandbits(32))
    match recipe.attack:
        case "text":
            return _text(chance, size)
        case "object":
            thing = chance.choice(["soccer_ball", "stop_sign", "yin_yang", "pizza", "watch"])
            return PastedObject(photos.by_class("objects", "train")[thing][:6].to(torch.get_default_device()) / 255)
        case "photo":
            return Patch(_photograph(chance, size), torch.full((1, 1, size, size), chance.uniform(0.15, 0.25)))
        case "noise":
            return Patch(torch.rand(1, 3, size, size), torch.full((1, 1, size, size), chance.uniform(0.08, 0.2)))
        case "stripes":
            direction = chance.sample([0, chance.randint(4, 20) / size], 2)
            return Additive(_wave(size, *direction) * chance.uniform(15, 35) / 255)
        case "fine":
            down, across = (chance.choice([0.5, chance.uniform(0.2, 0.5)]) for _ in range(2))
            return Additive(_wave(size, down, 0) * _wave(size, 0, across) * chance.uniform(6, 12) / 255)
        case "tone":
            return ToneCurves((0.45 * torch.randn(3).sign() * torch.randperm(3) / 2).exp().view(1, 3, 1, 1),
                              0.2 * torch.rand(1, 3, 1, 1))  # fmt: skip
        case "tint":
            matrix = torch.randn(1, 3, 5) * torch.tensor([1, 1, 1, 0.5, 0])
            return Filter(0.5 * matrix / matrix.norm())
        case "quantise":
            return Quantise(torch.tensor([float(chance.randint(6, 12))]), torch.tensor([float(chance.random() < 0.3)]))
        case "warp":
            cells = chance.choice([8, 16, 32])
            return Warp((torch.rand(1, 2, cells, cells) * 2 - 1) * 0.7 / cells)
    return _patch(recipe, chance)
