"""What slow work on data shows: a bar in a terminal, and a line now and then in a job's log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

log = logging.getLogger(__name__)

QUIET_SECONDS = 30  # where the output is a file: the longest gap between two lines, the work permitting


@contextmanager
def progress(description: str, unit: str = "tokens") -> Iterator[Callable[[float, int], None]]:
    """A function that hears the share that is done, and the count of `unit` so far."""
    console, shown = Console(stderr=True), time.monotonic()
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[count]:,} " + unit),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    task = bar.add_task(description, total=1, count=0)

    def report(share: float, count: int) -> None:
        nonlocal shown
        bar.update(task, completed=share, count=count)
        if bar.disable and (now := time.monotonic()) >= shown + QUIET_SECONDS:
            shown = now
            log.info("%s: %.0f%%, %s %s", description, 100 * min(share, 1), f"{count:,}", unit)

    with bar:
        yield report
