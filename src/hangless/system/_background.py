"""Runs something that may block for good, such as a call to the store, where it can be walked away from."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from hangless.system._threads import start_thread

_T = TypeVar("_T")
_JOIN_TIMEOUT = 0.25


class CancelledError(Exception):
    pass


class BackgroundTask(Generic[_T]):
    def __init__(self, task: Callable[[Callable[[float], None]], _T]) -> None:
        """The task gets a function to sleep with, which raises once the result is no longer wanted."""
        self.result: _T | None = None
        self.error: Exception | None = None
        self._cancelled = threading.Event()
        self._thread = start_thread("errand", self._run, task)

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

    def pause(self, seconds: float) -> None:
        """Sleeps, unless the task ends meanwhile."""
        if self._thread.is_alive():
            self._thread.join(seconds)
        else:
            self._cancelled.wait(seconds)

    def close(self) -> None:
        self._cancelled.set()
        self._thread.join(_JOIN_TIMEOUT)
