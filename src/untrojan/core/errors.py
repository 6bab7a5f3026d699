"""The one error users see: a sentence with the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

FAILURES = (Exception, SystemExit)  # a model's own code may call sys.exit, whose status must not pass for a verdict


class UntrojanError(Exception):
    """A problem with the input, worded for the person who can fix it."""


def printable(text: str) -> str:
    """Names come from untrusted files; a control character in one could rewrite the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def gist(error: BaseException) -> str:
    """A library's error, cut down to fit inside a sentence."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text.split(". ")[0][:200].rstrip(".")


def sentence(error: BaseException) -> str:
    """Any error, as users are shown it."""
    if isinstance(error, UntrojanError):
        return str(error)
    if isinstance(error, OSError):
        cause = error.strerror or gist(error)
        return f"{error.filename or 'A file'} cannot be read or written ({cause}); check the path and the disk."
    return f"The run failed ({type(error).__name__}: {gist(error)}); check the model and its options."


@contextmanager
def explained(problem: str, fix: str) -> Iterator[None]:
    """Parsers raise anything at all on damaged files; turn that into one sentence."""
    try:
        yield
    except UntrojanError:
        raise
    except FAILURES as error:
        raise UntrojanError(f"{problem} ({gist(error)}); {fix}.") from error


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UntrojanError(
            f"This needs {module}, which is not installed; run pip install '.[{extra}]' in untrojan's folder."
        ) from error
