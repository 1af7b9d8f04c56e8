"""Runs something that may block for good, such as a store request, on a thread that can be left behind."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from hangless.system._threads import start_thread

_T = TypeVar("_T")
# After this, `close` leaves the thread behind. One that only sleeps or polls has ended by then.
_JOIN_TIMEOUT = 0.25


class CancelledError(Exception):
    """Raised by a task's `sleep` once its result is no longer wanted."""


class BackgroundTask(Generic[_T]):
    """One task on a thread of its own. Its caller polls `result` and `error`.

    `concurrent.futures` does not fit. Python joins an executor's threads at exit, so a task that never
    returns would keep the process from ending, and a running `Future` cannot be cancelled.
    """

    def __init__(self, task: Callable[[Callable[[float], None]], _T]) -> None:
        """The task gets a function to sleep with, which raises once the result is no longer wanted."""
        self.result: _T | None = None
        self.error: Exception | None = None
        self._cancelled = threading.Event()
        self._thread = start_thread("background", self._run, task)

    def _run(self, task: Callable[[Callable[[float], None]], _T]) -> None:
        try:
            self.result = task(self._sleep)
        except CancelledError:
            pass
        except Exception as error:
            self.error = error

    def _sleep(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise CancelledError

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self, seconds: float) -> None:
        """Returns once the task has ended, or after this time."""
        self._thread.join(seconds)

    def pause(self, seconds: float) -> None:
        """Sleeps between two polls, unless the task ends meanwhile. It also sleeps if the task has ended."""
        if self.is_running:
            self.wait(seconds)
        else:
            self._cancelled.wait(seconds)

    def close(self) -> None:
        """Cancels the task, and waits a moment for its thread."""
        self._cancelled.set()
        self.wait(_JOIN_TIMEOUT)


def run_for(seconds: float, work: Callable[[Callable[[float], None]], _T]) -> BackgroundTask[_T]:
    """Runs `work` as a task, and returns that closed. Its thread is left behind if it takes longer."""
    with contextlib.closing(BackgroundTask(work)) as task:
        task.wait(seconds)
    return task
