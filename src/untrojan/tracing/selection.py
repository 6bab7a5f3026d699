"""Which suspects to look for groups among, where there are too many to compare each with each."""

import torch
from torch import Tensor

from untrojan.tracing.groups import Scaler
from untrojan.tracing.store import UNREADABLE, Store

_RANDOM, _UNUSUAL = 1400, 600
_COMPONENTS = 128


def working_rows(store: Store, predicted: Tensor, widths: list[int]) -> Tensor:
    """A random sample, which holds any common trigger; and the images least like it, which hold a rare one."""
    readable = (predicted != UNREADABLE).nonzero()[:, 0]
    if len(readable) <= _RANDOM + _UNUSUAL:
        return readable
    drawn = readable[torch.randperm(len(readable))[:_RANDOM]].sort().values
    scaler = Scaler.of(sample := store.take(drawn).values.float(), widths)
    axes = torch.svd_lowrank(scaler(sample)[:, widths[0] :], _COMPONENTS)[2]

    def unexplained(profiles: Tensor) -> Tensor:
        scaled = scaler(profiles.float())[:, widths[0] :]
        return scaled.square().sum(1) - (scaled @ axes).square().sum(1)

    unusual = torch.cat([unexplained(shard.values) for shard in store]).index_fill(0, drawn, -1)
    return torch.cat([drawn, readable[unusual[readable].topk(_UNUSUAL).indices]]).sort().values
