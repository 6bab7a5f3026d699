"""What a result needs in order to print and save itself. The package's root says who provides it."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol


class Views[Shown](Protocol):
    def summary(self, result: Shown) -> str: ...

    def embedded(self, result: Shown) -> str: ...

    def write_folder(self, result: Shown, folder: Path) -> None: ...


current: Callable[[], Views]


def provide(provider: Callable[[], Views]) -> None:
    global current
    current = provider
