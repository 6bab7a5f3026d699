"""Results go to standard output; progress, errors and whatever libraries print go to standard error."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from untrojan import progress
from untrojan.errors import printable, sentence

DONE, FOUND, ERROR, UNSURE = range(4)


@contextmanager
def terminal() -> Iterator[Callable[[str], None]]:
    """Gives the function that prints a result. Any failure exits with ERROR, since 1 would mean a backdoor."""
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
        print(
            text.encode(output.encoding or "utf-8", "backslashreplace").decode(output.encoding or "utf-8"),
            file=output,
            flush=True,
        )
        bar.start()

    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"), bar, progress.watching(watch):
            yield show
    except Exception as error:
        print(f"untrojan: {printable(sentence(error))}", file=sys.stderr)
        raise SystemExit(ERROR) from None
