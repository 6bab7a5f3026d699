"""How a message names an option: as a keyword in Python, and as a flag on the command line."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_flags = ContextVar("flags", default=False)


def option(keyword: str, value: object = None) -> str:
    """`size=224` for a Python caller, `--size 224` on the command line."""
    if not _flags.get():
        return f"{keyword}=" + ("" if value is None else repr(value))
    shown = ",".join(map(str, value)) if isinstance(value, tuple) else value
    return f"--{keyword.replace('_', '-')}" + ("" if value is None or value is True else f" {shown}")


def uses_flags() -> bool:
    return _flags.get()


@contextmanager
def using_flags(wanted: bool = True) -> Iterator[None]:
    token = _flags.set(wanted)
    try:
        yield
    finally:
        _flags.reset(token)
