"""Raises a verdict in threads that are in no call of ours, but may be about to read what a GPU left.

Python lets one thread give another an exception's class, which that thread raises as soon as it runs
Python code again: when `.item()` returns, before its value is stored. To arm a thread is to do that.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterable, Iterator

from hangless.compat._runtime import is_waiting_for_backward
from hangless.engines.nccl._communicator import is_inside_nccl
from hangless.rank._errors import CollectiveError
from hangless.record._verdict import Cause, Verdict
from hangless.system._paths import is_waiting_code
from hangless.system._threads import frames_of_other_threads, is_ours


def _interruptible_threads() -> set[int]:
    """The ids of the program's own Python threads.

    In a thread that C++ runs, such as autograd's, the exception would wait for some later step.
    """
    threads = (t for t in threading.enumerate() if not isinstance(t, threading._DummyThread))
    return {t.ident for t in threads if t.ident and t.is_alive() and not is_ours(t)}


class AsyncErrors:
    """Sees to it that a thread gets the error of one failure once, however many groups that takes down.

    Callers that arm or exempt a thread hold the job lock.
    """

    def __init__(self) -> None:
        self.told: set[tuple[int, Cause, tuple[int, ...]]] = set()
        """Which thread has had which error, or will, since the last call that was launched."""
        self.undelivered: set[int] = set()
        """The threads that are armed, and have not raised yet."""
        self.spared: set[int | None] = set()
        """The threads that have KeyboardInterrupt coming, which must not be replaced."""
        self.leaving: dict[int, object] = {}
        """For each thread that is destroying a group, that group."""
        self.owed: dict[int, Verdict] = {}
        """For such a thread, the verdict on another group, which it raises once it is done."""

    @contextlib.contextmanager
    def while_leaving(self, group: object) -> Iterator[None]:
        """Keeps this thread from being armed while it destroys the group."""
        self.leaving[threading.get_ident()] = group
        try:
            yield
        finally:
            self.leaving.pop(threading.get_ident(), None)

    def start_afresh(self) -> None:
        """Forgets who was told what. The program has dealt with its error, and goes on with new calls."""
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
        """On autograd's thread, disarms whoever waits in `backward`: the error raised here reaches them."""
        if self.undelivered and threading.get_ident() not in _interruptible_threads():
            frames = frames_of_other_threads()
            for thread in list(self.undelivered):
                if is_waiting_for_backward(frames.get(thread)):
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), None)
                    self.undelivered.discard(thread)

    def arm(self, verdict: Verdict, threads: Iterable[int], group: object) -> None:
        """Raises the verdict on `group` in these threads and in the main thread, unless they know of it."""
        undelivered = self.undelivered

        class Armed(CollectiveError):
            """Python can be given only a class. Calling this one yields the error with its verdict."""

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
        """Whether the main thread is armed, and has not yet come back to Python."""
        main = threading.main_thread()
        return main.is_alive() and main.ident in self.undelivered

    def is_main_thread_in_our_wait(self) -> bool:
        """Whether the main thread is in a wait of ours. That has a deadline, and the error follows it."""
        main = threading.main_thread().ident
        frame = sys._current_frames().get(main or 0)
        return frame is not None and is_waiting_code(frame.f_code.co_filename) and not is_inside_nccl(main)
