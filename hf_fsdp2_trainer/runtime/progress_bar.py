"""Progress through work that comes before training."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress

from . import console


@contextmanager
def progress_bar(label: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and a line now and then in a log. It starts no thread, as workers are forked.

    Yields what to call with each count that is done.
    """
    live = console.console.is_terminal and console.is_main()
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn(f"{{task.completed:,}} {unit}"),
        progress.TimeRemainingColumn(),
        console=console.console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        speed_estimate_period=3600,
        disable=not live,
    )
    task, done, shown = bar.add_task(console.printable(label), total=total), 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if time.monotonic() - shown > (0.2 if live else 15):
            shown = time.monotonic()
            bar.update(task, completed=done, refresh=True)
            if not live:
                console.say(f"{label}: {done:,}{f' of {total:,}' if total else ''} {unit}")

    with bar:
        yield advance
