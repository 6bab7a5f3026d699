"""Where a network came from."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from untrojan.core.tasks import Task

type Saver = Callable[[nn.Module, Path], None]


@dataclass(frozen=True)
class Origin:
    """Where a network came from, and how to write it back in the same form."""

    format: str
    sha256: str  # of the weights
    save: Saver
    suffixes: tuple[str, ...] = (".safetensors",)  # endings that a saved copy may have; none for a folder
    revision: str | None = None
    arch: str | None = None
    arch_sha256: str | None = None
    files: Mapping[str, str] = field(default_factory=dict)  # the hash of each file that decides the outputs
    weight_set: str | None = None  # which one this is, where the files hold several
    output: str | None = None  # which of the network's outputs holds the class scores
    options: Mapping[str, str] = field(default_factory=dict)  # what the user gave to load it, as on a command line
    native: bool = True  # an ordinary torch module, which takes any size and trains in mixed precision
    task: Task = "classification"


def hash_state(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for key, tensor in network.state_dict().items():
        if isinstance(tensor, Tensor):
            plain = tensor.dequantize() if tensor.is_quantized else tensor
            digest.update(key.encode())
            digest.update(plain.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
