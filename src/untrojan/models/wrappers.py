"""Adapters for networks that do not take a channels-first batch of any size."""

from typing import Self

import torch
from torch import Tensor, nn

from untrojan.core import limits
from untrojan.models.outputs import named_outputs, score_tables


class ChannelsLastInput(nn.Module):
    def __init__(self, inner: nn.Module, drop_channel: bool = False) -> None:
        super().__init__()
        self.inner, self.drop_channel = inner, drop_channel

    def forward(self, images: Tensor) -> Tensor:
        return self.inner(images[:, 0] if self.drop_channel else images.permute(0, 2, 3, 1))


class FixedBatch(nn.Module):
    """Feeds a network that was exported for one batch size."""

    def __init__(self, inner: nn.Module, size: int, vectorise: bool = False) -> None:
        super().__init__()
        self.inner, self.size, self.vectorise = inner, size, vectorise

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        padded = torch.cat([images, images[:1].expand(-len(images) % self.size, *images.shape[1:])])
        batches = padded.unflatten(0, (-1, self.size))
        if self.vectorise:
            return {name: part.flatten(0, 1)[: len(images)] for name, part in torch.vmap(self._run)(batches).items()}
        parts = [self._run(batch) for batch in batches]
        return {name: torch.cat([part[name] for part in parts])[: len(images)] for name in parts[0]}

    def _run(self, batch: Tensor) -> dict[str, Tensor]:
        output = self.inner(batch)
        tables = score_tables(output, self.size)
        # Other outputs keep their names and places, with nothing in them.
        return {
            name: tables.get(name, batch.new_empty(self.size, 0, dtype=torch.long)) for name in named_outputs(output)
        }

    def train(self, mode: bool = True) -> Self:
        """Exported programs have their mode built in, and refuse to change it."""
        return self


def input_layout(sides: list[int | None]) -> tuple[bool, int | None, tuple[int, int] | None]:
    """From a declared input shape without its batch: whether channels come last, how many, and the size."""
    if len(sides) not in (2, 3):
        raise ValueError(f"its input has shape {sides}, which is not an image")
    last = len(sides) == 2 or (sides[0] not in (1, 3) and sides[2] in (1, 3))
    height, width, channels = (*sides, 1)[:3] if last else (*sides[1:], sides[0])
    limits.check(max(side or 0 for side in sides), limits.INPUT_SIDE, "The side of the model's input")
    return last, channels, (height, width) if height and width else None
