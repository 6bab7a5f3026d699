"""Groups of images that share something which the others lack.

A ridge regression on the profiles tells a set of images from the rest. The set is a group if the regression, fitted
without each image in turn, gives the same set back.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

LEAST_MEMBERS = 4
_RIDGE, _DETAIL_WEIGHT = 0.3, 1.5
_LEAST_SPREAD, _LONGEST = 0.3, 3  # of the mean channel's spread; times the usual length of a part
_SEEDS, _NEIGHBOURS = 2, 4  # for each class and each way of looking at it
JOINS, JOINS_STRICTLY = 0.45, 0.65  # share of the members' mean score; the first can run on into a natural group
_ROUNDS, _LEAST_LEVEL = 8, 0.2
_BESIDE = 0.15  # other images of its class, for each of a group's
_MOST_IF_MIXED = 0.35  # share of the suspects in a group that has no class
_SAME = 0.6  # share of their members that two groups have in common


@dataclass(frozen=True)
class Scaler:
    """Brings each part of a profile to about unit length, so that all depths count alike."""

    mean: Tensor
    scale: Tensor
    widths: list[int]

    @classmethod
    def of(cls, profiles: Tensor, widths: list[int]) -> Scaler:
        mean, scales = profiles.mean(0), []
        for part, length in zip((profiles - mean).split(widths, 1), _lengths(widths), strict=True):
            spread = part.abs().mean(0)
            spread = spread + _LEAST_SPREAD * spread.mean() + 1e-9
            scales.append(length / (spread * (part / spread).norm(dim=1).median().clamp(min=1e-3)))
        return cls(mean, torch.cat(scales), widths)

    def __call__(self, profiles: Tensor) -> Tensor:
        scaled = (profiles - self.mean).mul_(self.scale)
        for part, length in zip(scaled.split(self.widths, 1), _lengths(self.widths), strict=True):
            part *= (_LONGEST * length / part.norm(dim=1, keepdim=True)).clamp(max=1)  # or one image outweighs a group
        return scaled


def _lengths(widths: list[int]) -> list[float]:
    return [(weight / len(widths)) ** 0.5 for weight in (_DETAIL_WEIGHT, *[1] * (len(widths) - 1))]


@dataclass(frozen=True)
class Group:
    members: Tensor  # [N] bool
    target: int | None  # the class that most of them get
    suspicion: float
    ridge: Ridge  # that tells them from the rest
    joins: float = JOINS


class Ridge:
    """Over one set of scaled profiles, for any labelling of them."""

    def __init__(self, scaled: Tensor, products: Tensor, emphasis: Tensor) -> None:
        """`products` are those of the profiles, with each column's weighted by its `emphasis`."""
        self.scaled, self.products, self.emphasis = scaled, products, emphasis
        gram = products + 1
        gram.diagonal().add_(_RIDGE)
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))

    @classmethod
    def both(cls, scaled: Tensor, widths: list[int]) -> tuple[Ridge, Ridge]:
        """On whole profiles; and on their detail alone, which the network's channels would drown."""
        by_detail, by_network = (part @ part.T for part in scaled.tensor_split(widths[:1], 1))
        alone, is_detail = _lengths(widths)[0] ** -2, torch.arange(sum(widths)) < widths[0]
        return cls(scaled, by_network.add_(by_detail), torch.ones(())), cls(
            scaled, alone * by_detail, alone * is_detail
        )

    def extended(self, scaled: Tensor) -> Ridge:
        every = torch.cat([self.scaled, scaled])
        new = self.emphasis * scaled @ every.T
        products = torch.cat([torch.cat([self.products, new.T[: len(self.scaled)]], 1), new])
        return Ridge(every, products, self.emphasis)

    def left_out(self, labels: Tensor) -> Tensor:
        """[N, labellings]: what the others say of each image."""
        return labels - self.inverse @ labels / self.inverse.diagonal()[:, None]

    def weights(self, members: Tensor, joins: float) -> tuple[Tensor, Tensor]:
        """With the bias. They give 0 for a clean image, and 1 for one that just joins the members."""
        dual = self.inverse @ members.float() / (joins * self.level(members[:, None]))
        return self.emphasis * (dual @ self.scaled), dual.sum()

    def unexplained(self, rows: Tensor) -> Tensor:
        """The products of these images' profiles, less all that the other images account for."""
        return torch.linalg.inv(self.inverse[rows][:, rows]) - _RIDGE * torch.eye(len(rows))

    def level(self, members: Tensor) -> Tensor:
        """[labellings]: the members' mean score."""
        scores = self.left_out(members.float())
        return ((scores * members).sum(0) / members.sum(0).clamp(min=1)).clamp(min=_LEAST_LEVEL)

    def resemblance(self, members: Tensor) -> Tensor:
        """[N, labellings]: what the others say of each image, over what they say of the members."""
        return self.left_out(members.float()) / self.level(members)

    def grown(self, seeds: Tensor, free: Tensor, joins: float = JOINS) -> Tensor:
        """[N, seeds] bool. Only `free` images join or leave."""
        for _ in range(_ROUNDS):
            seeds = (self.resemblance(seeds) > joins).where(free[:, None], seeds)
        return seeds


def find_groups(ridge: Ridge, classes: Tensor, margins: Tensor, suspect: Tensor, hints: list[Tensor]) -> list[Group]:
    """The most suspicious first. Only `suspect` images can be members; `hints` are further sets to start from."""
    seeds = [one for one in hints if one.sum() >= 2]
    for answer in classes[suspect].unique():
        if len(rows := ((classes == answer) & suspect).nonzero()[:, 0]) >= LEAST_MEMBERS:
            seeds += [torch.zeros_like(suspect).index_put((rows,), one) for one in _seeds(ridge, rows)]
    if not seeds:
        return []
    strict = ridge.grown(starts := torch.stack(seeds, 1).unique(dim=1), suspect, JOINS_STRICTLY)
    grown = torch.cat([ridge.grown(torch.cat([starts, strict], 1), suspect), strict], 1).unique(dim=1)
    grown = grown[:, (grown.sum(0) >= LEAST_MEMBERS) & ((~grown).sum(0) >= LEAST_MEMBERS)]
    shares = grown.float()
    # About the length of the members' mean profile, less all that other images account for.
    novelty = (1 / (shares * (ridge.inverse @ shares)).sum(0) - 1 / (ridge.inverse.diagonal() @ shares)).clamp(min=0)
    distinct = (ridge.level(grown) * novelty.sqrt()).tolist()
    found = [_weighed(ridge, *pair, classes, margins) for pair in zip(grown.T, distinct, strict=True)]
    same = (shares.T @ shares >= _SAME * shares.sum(0).maximum(shares.sum(0)[:, None])).tolist()
    kept: list[int] = []
    for at in sorted(range(len(found)), key=lambda at: -found[at].suspicion):
        aimless = found[at].target is None and found[at].members.sum() > _MOST_IF_MIXED * suspect.sum()
        kept += [] if aimless or any(same[at][other] for other in kept) else [at]
    return [found[at] for at in kept]


def _seeds(ridge: Ridge, rows: Tensor) -> list[Tensor]:
    """Within one class, by what is new in its images: the tightest knots, and the loose likenesses of many."""
    novel, seeds = ridge.unexplained(rows), []
    centred = novel - novel.mean(0) - novel.mean(1, keepdim=True) + novel.mean()
    for products in (novel, centred):
        lengths, between = products.diagonal().clamp(min=1e-9).sqrt(), products.clone().fill_diagonal_(0)
        cosines, nearest = (between / lengths / lengths[:, None]).topk(min(_NEIGHBOURS, len(rows) - 1), 1)
        tightness = cosines.mean(1) * lengths
        for _ in range(_SEEDS):
            first = tightness.argmax(0, keepdim=True)
            knot = torch.cat([first, nearest[first[0]]])
            shared = between[:, knot].sum(1)
            seeds.append((shared > shared[knot].mean() / 2).index_fill(0, knot, True))
            tightness = tightness.masked_fill(seeds[-1], -1)
    for axis in torch.linalg.eigh(centred.fill_diagonal_(0).cpu()).eigenvectors.T[-_SEEDS:].to(novel):
        seeds += [side > side.topk(LEAST_MEMBERS).values.mean() / 2 for side in (axis, -axis)]
    return seeds


def _weighed(ridge: Ridge, members: Tensor, distinct: float, classes: Tensor, margins: Tensor) -> Group:
    """A trigger's group is surely classified, mostly alike, and not simply its class."""
    of_target = classes == (target := int(classes[members].mode().values))
    sure = (margins[members].median() / margins.median().clamp(min=1e-9)).clamp(0.05, 1)
    apart = ((of_target & ~members).sum() / (_BESIDE * members.sum())).clamp(0.1, 1)
    pure = of_target[members].float().mean()
    return Group(members, target if pure > 0.5 else None, (distinct * sure * apart * (1 + pure) / 2).item(), ridge)
