"""A progress bar, on a terminal only, and only once the work has proved to take a while."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

# The bar appears only after this long, so that quick work prints nothing, and is then redrawn at most this
# often.
_REDRAW_INTERVAL = 0.2


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Provide a function to call with the amount that is done. A `total` of 0 means that it is unknown."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    console = Console(stderr=True, color_system=None if os.getenv("NO_COLOR") else "auto")
    columns = TextColumn(title), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False)
    task = bar.add_task("", total=total or None)
    due = time.monotonic() + _REDRAW_INTERVAL

    def show(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            bar.start()
            bar.update(task, completed=done, refresh=True)
            due = time.monotonic() + _REDRAW_INTERVAL

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
