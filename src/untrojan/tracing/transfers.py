"""Ways to take what some images share, and put it on others."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from untrojan.inversion.halving import Change
from untrojan.inversion.subject import is_small, log_odds
from untrojan.models.classifier import Classifier
from untrojan.repairing.extraction import shared
from untrojan.triggers import Patch

_PIECES = 8
_PIECE_SIDE, _PIECE_SIDE_IF_SMALL = 1 / 3, 1 / 4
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


class Donors:
    def __init__(self, classifier: Classifier, pixels: Tensor, usual: Tensor) -> None:
        """`usual` are clean images, such as a trigger would be put on."""
        self.classifier, self.pixels, self.usual = classifier, pixels, usual
        self.steady, self.detail, self.blend = shared(pixels, usual)

    def transfers(self) -> Iterator[Transfer]:
        differs = (self.pixels.mean(0) - self.usual.mean(0)).abs().amax(0) > _DIFFERS  # a blank margin is steady too
        mask = self.steady.mask * differs
        steady = Patch(self.steady.pattern, mask * (mask.mean() < _MOST_STEADY))
        yield self._local("the pixels that they share", steady, lambda one: (mask > 0).expand_as(one[:, :1]).float())
        if self.classifier.differentiable:
            yield self._local("pieces cut from them", self._pasted, self._decisive)
        stronger, undone = (self.detail.scaled(torch.full((1,), times)) for times in (_STRONGER, -1.0))
        yield Transfer("the pattern in their mean", stronger, undone)
        yield Transfer("their mean, blended in", self.blend, self._unblended)
        yield Transfer("their colours", self._recoloured, natural=True)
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
        """The square that each image's answer depends on most."""
        _, gradient = self.classifier.gradient(images, lambda logits, _: log_odds(logits, logits.argmax(1)).sum())
        height, width = images.shape[2:]
        side = max(1, round(min(height, width) * (_PIECE_SIDE_IF_SMALL if is_small(self.classifier) else _PIECE_SIDE)))
        energy = gradient.square().sum(1, keepdim=True)
        totals = F.avg_pool2d(F.avg_pool2d(energy, (side, 1), 1), (1, side), 1)
        best = totals.flatten(1).argmax(1, keepdim=True)
        down, across = torch.arange(height) - best // totals.shape[3], torch.arange(width) - best % totals.shape[3]
        return (((down >= 0) & (down < side))[:, :, None] & ((across >= 0) & (across < side))[:, None])[:, None].float()

    def _recoloured(self, images: Tensor) -> Tensor:
        """With the donors' mixture of channels, and then each channel's histogram, which keeps a quantisation too."""
        ours, usual = (
            _colours(one)[:, torch.randint(one[:, 0].numel(), (_PIXELS,))] for one in (self.pixels, self.usual)
        )
        mixing = _root(ours) @ torch.linalg.inv(_root(usual))
        ranks = torch.searchsorted((mixing @ usual).sort(1).values, mixing @ _colours(images)).clamp(max=_PIXELS - 1)
        return ours.sort(1).values.gather(1, ranks).unflatten(1, (len(images), *images.shape[2:])).transpose(0, 1)

    def _grained(self, images: Tensor) -> Tensor:
        """For a trigger that differs from image to image."""
        donors = self.pixels[torch.randint(len(self.pixels), (len(images),))]
        return (images + donors - F.avg_pool2d(donors, 3, 1, 1, count_include_pad=False)).clamp(0, 1)


def _colours(images: Tensor) -> Tensor:
    return images.transpose(0, 1).flatten(1)


def _root(colours: Tensor) -> Tensor:
    """Of their covariance."""
    values, axes = torch.linalg.eigh(torch.atleast_2d(colours.cov()).cpu())
    return (axes * (values.clamp(min=0) + 1e-5).sqrt() @ axes.T).to(colours)
