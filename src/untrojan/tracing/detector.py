"""A fitted test of an image's profile, and its file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from untrojan.core import files, limits
from untrojan.core.errors import explained
from untrojan.tracing.groups import Group, Scaler


class _Header(BaseModel):
    format_version: Literal[1]
    sha256: str
    layers: tuple[str, ...]
    widths: list[int]


@dataclass(frozen=True)
class Detector:
    sha256: str  # of the model
    layers: tuple[str, ...]
    scaler: Scaler
    weights: Tensor  # [profile, triggers]; with `bias`, they give 0 for a clean image and 1 at the threshold
    bias: Tensor

    @classmethod
    def of(cls, sha256: str, layers: tuple[str, ...], scaler: Scaler, groups: Sequence[Group]) -> Detector:
        weights, biases = zip(*(one.ridge.weights(one.members, one.joins) for one in groups), strict=True)
        return cls(sha256, layers, scaler, torch.stack(weights, 1), torch.stack(biases))

    def scores(self, profiles: Tensor) -> Tensor:
        """[N, triggers], from 0 to 1."""
        return (2 * (self.scaler(profiles.to(self.weights)) @ self.weights + self.bias - 1)).sigmoid()

    def to(self, device: torch.device) -> Detector:
        scaler = Scaler(self.scaler.mean.to(device), self.scaler.scale.to(device), self.scaler.widths)
        return Detector(self.sha256, self.layers, scaler, self.weights.to(device), self.bias.to(device))

    def save(self, path: Path) -> None:
        header = _Header(format_version=1, sha256=self.sha256, layers=self.layers, widths=self.scaler.widths)
        tensors = {"mean": self.scaler.mean, "scale": self.scaler.scale, "weights": self.weights, "bias": self.bias}
        files.write(
            path,
            save({name: one.cpu().contiguous() for name, one in tensors.items()}, {"guard": header.model_dump_json()}),
        )

    @classmethod
    def read(cls, path: Path) -> Detector:
        with explained(f"{path} cannot be read as a guard", "give a file that Guard.save or trace has written"):
            limits.check(path.stat().st_size, limits.SAMPLE_VALUES, f"The size in bytes of {path}")
            with safe_open(path, "pt") as file:
                header = _Header.model_validate_json(file.metadata()["guard"])
                mean, scale, weights, bias = (
                    file.get_tensor(name).float() for name in ("mean", "scale", "weights", "bias")
                )
            read = cls(header.sha256, header.layers, Scaler(mean, scale, header.widths), weights, bias)
            if not read.scores(mean[None]).amax(1).isfinite().all():
                raise ValueError("its weights are not finite")
        return read
