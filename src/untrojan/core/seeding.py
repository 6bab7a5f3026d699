"""Seeding that leaves the caller's random state alone."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Inside, random numbers follow `seed` and new tensors are made on `device`."""
    accelerator = device if device is not None and device.type != "cpu" else None
    devices, kind = ([accelerator], accelerator.type) if accelerator else ([], "cuda")
    with torch.random.fork_rng(devices, device_type=kind), accelerator or nullcontext(), torch.enable_grad():
        # torch.manual_seed reaches every GPU, whose state only a run on it puts back.
        (torch.manual_seed if accelerator else torch.default_generator.manual_seed)(seed % 2**63)
        yield
