"""Results go to standard output; progress, errors and whatever libraries print go to standard error."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from untrojan.core import progress
from untrojan.core.errors import FAILURES, printable, sentence
from untrojan.core.options import using_flags

DONE, FOUND, ERROR, UNSURE = range(4)
INTERRUPTED = 130


@contextmanager
def terminal(verbose: bool) -> Iterator[Callable[[str], None]]:
    """Gives the function that prints a result. Any failure exits with ERROR, since 0, 1 and 3 are verdicts."""
    output, console = sys.stdout, Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, speed_estimate_period=3600
    )
    row = bar.add_task("Loading", total=None)

    def watch(task: str, done: float) -> None:
        if task != bar.tasks[0].description or done < bar.tasks[0].completed:
            bar.reset(row, total=1, description=task)
        bar.update(row, completed=done)

    def show(text: str) -> None:
        bar.live.stop()  # or the bar would be drawn over the result
        with suppress(BrokenPipeError):  # a reader that has seen enough stops no work
            _print(text, output)
        bar.start()

    try:
        with redirect_stdout(sys.stderr), bar, progress.watching(watch), using_flags(), _logging(verbose):
            yield show
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    except FAILURES as error:
        if verbose:
            tell(*traceback.format_exc().splitlines())
        tell(f"untrojan: {sentence(error)}")
        raise SystemExit(ERROR) from None


def tell(*lines: str) -> None:
    """On standard error, if that can still be written to."""
    with suppress(OSError):
        _print("\n".join(map(printable, lines)), sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python's last flush changes the exit status
        raise


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def _logging(verbose: bool) -> Iterator[None]:
    """With `verbose`, the library's log and other libraries' warnings are shown."""
    log, handler = logging.getLogger("untrojan"), logging.StreamHandler()
    level = log.level
    handler.setFormatter(_PrintableFormatter("%(name)s: %(message)s"))
    if verbose:
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
    try:
        with warnings.catch_warnings(action="default" if verbose else "ignore"):
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
