"""Where half precision pays."""

import torch
from torch import nn

from untrojan.core.errors import explained
from untrojan.core.options import option


def cpu_has_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def half_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that this device computes natively, if there is one."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and cpu_has_bfloat16() else None


def mixed_precision(device: torch.device, wanted: bool = True) -> torch.autocast:
    """For training, in which float16's gradients would vanish."""
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted and half_precision(device) == torch.bfloat16)


def training_precision(network: nn.Module, device: torch.device, native: bool) -> torch.autocast:
    """On a CPU, depthwise convolutions are slower in bfloat16."""
    depthwise = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in network.modules())
    return mixed_precision(device, native and not (depthwise and device.type == "cpu"))


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    with explained(f"The device {name} cannot be used", f"choose another {option('device')}, such as cpu"):
        return torch.zeros(1, device=name).device
