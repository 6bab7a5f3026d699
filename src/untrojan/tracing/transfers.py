"""Ways to take what some images share, and put it on others."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import permutations

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.inversion.halving import Change
from untrojan.inversion.odds import all_log_odds
from untrojan.inversion.subject import is_small
from untrojan.models.classifier import Classifier
from untrojan.repairing.extraction import shared
from untrojan.triggers import Patch

_PIECES = 3
_WINDOWS, _WINDOWS_IF_SMALL = (0.4, 4), (0.25, 6)  # share of the side, and how many to a side
_STRONGER = 1.3  # the mean keeps only the detail of a blended picture
_DIFFERS = 0.12
_MOST_STEADY = 0.12  # of the image
_PIXELS = 20_000  # that a distribution of colours is read from


@dataclass(frozen=True)
class Transfer:
    name: str
    change: Change
    removal: Change | None = None  # from the donors, where that can be done
    where: Change | None = None  # masks [N, 1, H, W] for the donors; None if it is all over them
    natural: bool = False  # clean models follow it too, as they follow a blue sky
    ghostly: bool = False  # a faint picture over a large image; in a small one, a mean can be the class's own shape
    exact: bool = False  # the donors have it pixel for pixel, as no photographs of different things do


class Donors:
    def __init__(self, classifier: Classifier, pixels: Tensor, usual: Tensor) -> None:
        """`usual` are clean images, such as a trigger would be put on."""
        self.classifier, self.pixels, self.usual = classifier, pixels, usual
        self.steady, self.detail, self.blend = shared(pixels, usual)

    def transfers(self) -> Iterator[Transfer]:
        differs = (self.pixels.mean(0) - self.usual.mean(0)).abs().amax(0) > _DIFFERS  # a blank margin is steady too
        mask = self.steady.mask * differs
        steady = Patch(self.steady.pattern, mask * (mask.mean() < _MOST_STEADY))
        same = self._local("the pixels that they share", steady, lambda one: (mask > 0).expand_as(one[:, :1]).float())
        yield replace(same, exact=True)
        yield self._local("pieces cut from them", self._pasted, self._decisive)
        stronger, undone = (self.detail.scaled(torch.full((1,), times)) for times in (_STRONGER, -1.0))
        yield Transfer("the pattern in their mean", stronger, undone, ghostly=not is_small(self.classifier))
        yield Transfer("their mean, blended in", self.blend, self._unblended, ghostly=not is_small(self.classifier))
        colours = [_colours(one)[:, torch.randint(one[:, 0].numel(), (_PIXELS,))] for one in (self.usual, self.pixels)]
        there, back = (partial(_recoloured, *pair) for pair in permutations(colours))
        yield Transfer("their colours", there, back, natural=True)
        yield Transfer("their finest detail", self._grained, natural=True)

    def _local(self, name: str, change: Change, where: Change) -> Transfer:
        return Transfer(name, change, lambda one: torch.lerp(one, self.usual[: len(one)], where(one)), where)

    def _unblended(self, images: Tensor) -> Tensor:
        return ((images - self.blend.mask * self.blend.pattern) / (1 - self.blend.mask)).clamp(0, 1)

    def _pasted(self, images: Tensor) -> Tensor:
        rows = torch.randint(len(self._places), (len(images),))
        return torch.lerp(images, self.pixels[rows], self._places[rows])

    @cached_property
    def _places(self) -> Tensor:
        return self._decisive(self.pixels[:_PIECES])

    def _decisive(self, images: Tensor) -> Tensor:
        """For each image, the square of it that takes another image furthest towards its class."""
        (height, width), (share, steps) = images.shape[2:], _WINDOWS_IF_SMALL if is_small(self.classifier) else _WINDOWS
        side, starts = max(1, round(min(height, width) * share)), torch.linspace(0, 1, steps)[:, None]
        down, across = (torch.arange(length) - (starts * (length - side)).round() for length in (height, width))
        down, across = (((one >= 0) & (one < side)).float() for one in (down, across))
        windows, best = (down[:, None, :, None] * across[:, None]).flatten(0, 1)[:, None], []
        for row, answer in enumerate(self.classifier.logits(images).argmax(1)):
            pasted = torch.lerp(self.usual[-1 - row % len(self.usual)], images[row], windows)
            best.append(all_log_odds(self.classifier.logits(pasted))[:, answer].argmax())
        return windows[torch.stack(best)]

    def _grained(self, images: Tensor) -> Tensor:
        """For a trigger that differs from image to image."""
        donors = self.pixels[torch.randint(len(self.pixels), (len(images),))]
        return (images + donors - F.avg_pool2d(donors, 3, 1, 1, count_include_pad=False)).clamp(0, 1)


def _recoloured(old: Tensor, new: Tensor, images: Tensor) -> Tensor:
    """With the mixture of channels in `new`, and then each channel's histogram, which keeps a quantisation too."""
    mixing = _root(new) @ torch.linalg.inv(_root(old))
    ranks = torch.searchsorted((mixing @ old).sort(1).values, mixing @ _colours(images)).clamp(max=_PIXELS - 1)
    return new.sort(1).values.gather(1, ranks).unflatten(1, (len(images), *images.shape[2:])).transpose(0, 1)


def _colours(images: Tensor) -> Tensor:
    return images.transpose(0, 1).flatten(1)


def _root(colours: Tensor) -> Tensor:
    """Of their covariance."""
    values, axes = torch.linalg.eigh(torch.atleast_2d(colours.cov()).cpu())
    return (axes * (values.clamp(min=0) + 1e-5).sqrt() @ axes.T).to(colours)
