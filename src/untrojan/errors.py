"""The one error users see: a sentence with the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


class UntrojanError(Exception):
    """A problem with the input, worded for the person who can fix it."""


def gist(error: BaseException) -> str:
    """A library's error, cut down to fit inside a sentence."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text.split(". ")[0][:200].rstrip(".")


@contextmanager
def explained(problem: str, fix: str) -> Iterator[None]:
    """Parsers raise anything at all on damaged files; turn that into one sentence."""
    try:
        yield
    except UntrojanError:
        raise
    except Exception as error:
        raise UntrojanError(f"{problem} ({gist(error)}); {fix}.") from error


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UntrojanError(
            f"This needs {module}, which is not installed; run pip install '.[{extra}]' in untrojan's folder."
        ) from error
