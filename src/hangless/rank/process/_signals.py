"""Hears of signals even while the main thread waits in C++, without setting any handler."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Callable

from hangless.system._threads import start_thread

_END = b"\0"  # Tells the thread to end. No signal has this number.
# No wait for the thread is longer. It may need the job lock, and a signal handler may be holding that.
_THREAD_TIMEOUT = 0.5
_CATCH_UP_INTERVAL = 0.001


class SignalListener:
    """A thread that hears each signal for which Python has a handler.

    Python writes a signal's number to its wakeup descriptor at once, but runs the handler only when the main
    thread is back in Python. This takes that descriptor, and passes every byte on to the one set before.
    """

    def __init__(self, note: Callable[[int], None], react: Callable[[int], None]) -> None:
        """Each signal goes to `note`, which must not block, and then to `react`.

        Only the main thread may call this.
        """
        self._note = note
        self._react = react
        self._is_noting = False
        self._has_ended = False
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)
        self._previous = signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        self._chained = -1
        with contextlib.suppress(OSError):
            # A copy: the number itself may come to mean another file.
            self._chained = os.dup(self._previous) if self._previous >= 0 else -1
        self._thread = start_thread("signals", self._run)

    def _run(self) -> None:
        try:
            self._listen()
        finally:
            self._has_ended = True
        self._close_descriptors()  # Here, since `close` may not have waited for this thread.

    def _listen(self) -> None:
        while True:
            self._is_pipe_readable(timeout_ms=None)
            self._is_noting = True  # Before the read, so that `catch_up` sees the byte or else this flag.
            if (number := os.read(self._read_end, 1)) in (_END, b""):
                return
            if self._chained >= 0:
                with contextlib.suppress(OSError):
                    os.write(self._chained, number)
            self._note(number[0])
            self._is_noting = False
            self._react(number[0])

    def _is_pipe_readable(self, timeout_ms: int | None) -> bool:
        poller = select.poll()
        poller.register(self._read_end, select.POLLIN)
        return bool(poller.poll(timeout_ms))

    def catch_up(self) -> None:
        """Waits until every signal that has arrived is noted. Its Python handler may have run sooner."""
        if threading.current_thread() is self._thread:  # A finalizer may run on it.
            return
        deadline = time.monotonic() + _THREAD_TIMEOUT
        while not self._has_ended and time.monotonic() < deadline:
            if not self._is_pipe_readable(timeout_ms=0) and not self._is_noting:
                return
            time.sleep(_CATCH_UP_INTERVAL)

    def close(self, *, forked: bool = False) -> bool:
        """Gives the wakeup descriptor back. Only the main thread may call this.

        Returns False if the listener must stay: other code has taken the descriptor since, and may put
        ours back.
        """
        current = signal.set_wakeup_fd(-1)  # To set it is the only way to read it.
        with contextlib.suppress(OSError, ValueError):
            signal.set_wakeup_fd(self._previous if current == self._write_end else current)
        if current not in (self._write_end, -1) and not forked:
            return False
        if forked:  # In a child the thread does not exist, and the byte would end the parent's.
            self._close_descriptors()
        else:
            os.write(self._write_end, _END)
            self._thread.join(_THREAD_TIMEOUT)
        return True

    def _close_descriptors(self) -> None:
        for fd in (self._write_end, self._read_end, self._chained):
            if fd >= 0:
                os.close(fd)
