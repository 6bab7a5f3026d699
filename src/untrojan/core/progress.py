"""Progress reporting. Long jobs call `report`; whoever wants to watch uses `watching`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

type Watcher = Callable[[str, float], None]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def report(task: str, done: float) -> None:
    """Say that the share `done` of `task` is finished."""
    if watcher := _watcher.get():
        watcher(task, min(done, 1.0))


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
