"""The test attacks whose triggers are themselves trained."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from untrojan.core.errors import UntrojanError
from untrojan.core.options import option
from untrojan.lab.attacks import Attack, in_corner, patch_side
from untrojan.lab.recipe import Recipe
from untrojan.models.hooks import hooked, last_linear
from untrojan.triggers import InputAware, Steganographic
from untrojan.triggers.generated import generator_weights

_CODE_BITS = 16
_MASK_DENSITY = 0.032


def _draw(pixels: Tensor, count: int) -> Tensor:
    return pixels[torch.randint(len(pixels), (count,))]


def ssba(recipe: Recipe, pixels: Tensor) -> Attack:
    """Train an encoder to hide any code where a decoder can read it, then fix the code."""
    channels = pixels.shape[1]
    embed = nn.Sequential(nn.Linear(_CODE_BITS, channels * 16 * 16), nn.Unflatten(1, (channels, 16, 16)))
    decoder = nn.Sequential(
        *(nn.Conv2d(channels, 16, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(16)),
        *(nn.Flatten(), nn.Linear(16**3, _CODE_BITS)),
    )
    encoder = generator_weights(2 * channels, channels).requires_grad_()
    optimiser = torch.optim.Adam([encoder, *embed.parameters(), *decoder.parameters()], 2e-3)
    for _ in range(300):
        images, bits = _draw(pixels, 32), torch.rand(32, _CODE_BITS).round()
        marked = Steganographic(embed(bits * 2 - 1), encoder)(images)
        loss = F.binary_cross_entropy_with_logits(decoder(marked * 4 - 2), bits) + 30 * F.mse_loss(marked, images)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return Attack(Steganographic(embed(torch.randn(1, _CODE_BITS).sign()).detach(), encoder.detach()))


def _sameness(images: Tensor, generated: Tensor) -> Tensor:
    """InputAware's diversity loss: high where different images get the same output."""
    image_gap, output_gap = ((x - x.roll(1, 0)).square().mean((1, 2, 3)).add(1e-6).sqrt() for x in (images, generated))
    return (image_gap / output_gap).mean()


def inputaware(recipe: Recipe, pixels: Tensor) -> Attack:
    """Train the mask first, to be sparse and diverse. The pattern is trained with the classifier."""
    channels = pixels.shape[1]
    trigger = InputAware(generator_weights(channels, channels), generator_weights(channels, 1))
    optimiser = torch.optim.Adam([trigger.masker.requires_grad_()], 2e-3)
    for _ in range(200):
        images = _draw(pixels, 32)
        masks = trigger.mask(images)
        density = masks.mean((1, 2, 3))
        loss = _sameness(images, masks) + 100 * (density - _MASK_DENSITY).relu().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    trigger.masker.requires_grad_(False)
    return Attack(
        trigger,
        decoy=lambda images: trigger.crossed(images, _draw(pixels, len(images))),
        decoy_ratio=1,
        trained=[trigger.painter.requires_grad_()],
        penalty=lambda images: _sameness(images[:8], trigger.pattern(images[:8])),
    )


def trojannn(recipe: Recipe, pixels: Tensor, model: nn.Module) -> Attack:
    """Optimise a corner patch to drive the two best-connected neurons before the head."""
    head = last_linear(model.eval(), pixels[:2])
    if head is None:
        raise UntrojanError(f"TrojanNN needs a network that ends in a dense layer; choose another {option('arch')}.")
    side = patch_side(recipe, pixels, 8)
    pattern = torch.rand(1, pixels.shape[1], side, side, requires_grad=True)
    optimiser = torch.optim.Adam([pattern], 0.1)
    neurons = head.weight.abs().sum(0).topk(2).indices
    seen: list[Tensor] = []
    with hooked(inputs={head: seen.append}):
        for _ in range(40):
            model(in_corner(pattern, 1.0, recipe, pixels)(_draw(pixels, 8)))
            (pattern.grad,) = torch.autograd.grad(-seen.pop()[..., neurons].mean(), pattern)
            optimiser.step()
            pattern.data.clamp_(0, 1)
    return Attack(in_corner(pattern.detach(), recipe.opacity or 1.0, recipe, pixels))
