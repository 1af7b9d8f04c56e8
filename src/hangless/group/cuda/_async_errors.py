"""Raises a verdict in threads that are in no call of ours, but may be about to read what a GPU left.

Python lets one thread give another an exception's class, which that thread raises as soon as it runs
Python code again: when `.item()` returns, before its value is stored.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterable, Iterator

from hangless.compat._runtime import is_waiting_for_backward
from hangless.rank._errors import CollectiveError
from hangless.record._verdict import Cause, Verdict
from hangless.system._paths import is_waiting_code
from hangless.system._threads import is_ours


def _interruptible_threads() -> set[int]:
    """Not those that C++ runs, such as autograd's, where the exception would wait for some later step."""
    threads = (t for t in threading.enumerate() if not isinstance(t, threading._DummyThread))
    return {t.ident for t in threads if t.ident and t.is_alive() and not is_ours(t)}


class AsyncErrors:
    """A thread hears of one failure once, however many groups it takes down. Hold the ledger's lock."""

    def __init__(self) -> None:
        self.told: set[tuple[int, Cause, tuple[int, ...]]] = set()
        """Which thread has had which error, or will, since the last call that was launched."""
        self.undelivered: set[int] = set()
        self.spared: set[int | None] = set()
        self.leaving: dict[int, object] = {}
        """The group that a thread is destroying."""
        self.owed: dict[int, Verdict] = {}
        """What became of other groups meanwhile."""

    @contextlib.contextmanager
    def while_leaving(self, group: object) -> Iterator[None]:
        self.leaving[threading.get_ident()] = group
        try:
            yield
        finally:
            self.leaving.pop(threading.get_ident(), None)

    def start_afresh(self) -> None:
        """The program has dealt with what it was told, and goes on."""
        self.told.clear()
        self.spared.discard(threading.get_ident())

    def _exempt_this_thread(self, cause: Cause, culprits: tuple[int, ...]) -> None:
        self.told.add((threading.get_ident(), cause, culprits))

    def on_abort(self, global_rank: int) -> None:
        self._exempt_this_thread(Cause.ABORTED, (global_rank,))

    def on_raise(self, verdict: Verdict) -> None:
        self._exempt_this_thread(verdict.cause, verdict.culprits)
        self._leave_to_autograd()

    def _leave_to_autograd(self) -> None:
        """An error that its thread raises reaches whoever called `backward`, who must not get two."""
        if self.undelivered and threading.get_ident() not in _interruptible_threads():
            frames = sys._current_frames()
            for thread in list(self.undelivered):
                if is_waiting_for_backward(frames.get(thread)):
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), None)
                    self.undelivered.discard(thread)

    def arm(self, verdict: Verdict, threads: Iterable[int], group: object) -> None:
        undelivered = self.undelivered

        class Armed(CollectiveError):
            # While another exception is being handled, Python calls this again with the first result.
            def __new__(cls, *_: object) -> CollectiveError:  # type: ignore[misc]
                undelivered.discard(threading.get_ident())
                return CollectiveError(verdict)

        Armed.__name__ = CollectiveError.__name__  # C++ may quote it.
        self._exempt_this_thread(verdict.cause, verdict.culprits)
        for thread in (
            _interruptible_threads().intersection([threading.main_thread().ident, *threads]) - self.spared
        ):
            if (thread, verdict.cause, verdict.culprits) in self.told:
                continue
            if thread in self.leaving:
                if self.leaving.get(thread) is not group:
                    self.owed.setdefault(thread, verdict)
                continue
            self.told.add((thread, verdict.cause, verdict.culprits))
            undelivered.add(thread)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Armed))

    def is_main_thread_unaware(self) -> bool:
        main = threading.main_thread()
        return main.is_alive() and main.ident in self.undelivered

    def is_main_thread_in_our_wait(self) -> bool:
        """Such a wait has a deadline, and the error follows it."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return frame is not None and is_waiting_code(frame.f_code.co_filename)
