"""Scan, explain and repair backdoors in image classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from untrojan.errors import UntrojanError
    from untrojan.explaining.explain import explain
    from untrojan.lab.evaluate import evaluate
    from untrojan.lab.plant import plant
    from untrojan.models.load import load
    from untrojan.registry.batch import scan_many
    from untrojan.repairing.repair import repair
    from untrojan.scanning.modes import trigger_modes
    from untrojan.scanning.scan import scan

__version__ = "0.1.0"
__all__ = ["UntrojanError", "evaluate", "explain", "load", "plant", "repair", "scan", "scan_many", "trigger_modes"]

# Resolved on first use, so that `untrojan --help` imports no torch.
_HOMES = {
    "UntrojanError": "errors",
    "evaluate": "lab.evaluate",
    "explain": "explaining.explain",
    "load": "models.load",
    "plant": "lab.plant",
    "repair": "repairing.repair",
    "scan": "scanning.scan",
    "scan_many": "registry.batch",
    "trigger_modes": "scanning.modes",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'untrojan' has no attribute {name!r}")
    return getattr(import_module(f"untrojan.{_HOMES[name]}"), name)
