"""Where half precision pays."""

import torch

from untrojan.core.errors import explained
from untrojan.core.options import option


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def half_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that this device computes natively, if there is one."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else None
    if device.type == "cpu" and cpu_has_bfloat16():
        return torch.bfloat16
    return None


def mixed_precision(device: torch.device, wanted: bool = True) -> torch.autocast:
    dtype = half_precision(device)
    return torch.autocast(device.type, dtype, enabled=wanted and dtype is not None)


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    with explained(f"The device {name} cannot be used", f"choose another {option('device')}, such as cpu"):
        return torch.zeros(1, device=name).device
