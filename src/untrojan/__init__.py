"""Scan, explain and repair backdoors in image classifiers."""

from functools import partial
from importlib import import_module

import lazy_loader

from untrojan.core.version import __version__ as __version__
from untrojan.results import views

# The names in __init__.pyi are imported on first use, so that `untrojan --help` imports no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
views.provide(partial(import_module, "untrojan.report.views"))
