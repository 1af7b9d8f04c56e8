"""Writes the rank's trace: the whole stacks of its threads, while a call cannot finish."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from hangless.rank._errors import in_flight
from hangless.rank.process._stacks import sample_threads
from hangless.record._frames import shortened
from hangless.record._snapshot import Stacks, Thread
from hangless.record._writer import LedgerWriter
from hangless.system._paths import is_our_file, is_waiting_code

_log = logging.getLogger("hangless")
# While the rank makes no call, a trace is renewed this often. A thread that does not wait may have moved.
_RENEWAL_INTERVAL = 1.0
_MAX_THREADS = 8
# Each is tried in turn as the most frames of a thread, until the trace fits into the ledger.
_FRAME_LIMITS = (96, 48, 24, 6)


class Tracer:
    """Takes the traces of one rank in one job. Only its watchdog uses it."""

    def __init__(self, ledger: LedgerWriter, is_idle: Callable[[threading.Thread], bool]) -> None:
        self._ledger = ledger
        self._is_idle = is_idle
        self._changed_at = 0
        self._taken_at = 0.0
        self._has_failed = False

    def renew(self) -> None:
        """Takes a trace, unless the last one is recent and the rank's calls have not changed since."""
        has_changed = self._ledger.changed_at() != self._changed_at
        if has_changed or time.monotonic() > self._taken_at + _RENEWAL_INTERVAL:
            self.take()

    def take(self) -> None:
        """Takes a trace. It raises nothing, since a verdict without stacks is better than none."""
        try:
            self._take()
        except Exception:
            if not self._has_failed:
                self._has_failed = True
                _log.exception(
                    "hangless: this rank's stacks could not be taken, so verdicts may lack them. "
                    "Keep this traceback for a bug report."
                )

    def _take(self) -> None:
        self._changed_at = self._ledger.changed_at()
        # Before the sample, so that every call which is older and still pending was made before it.
        self._taken_at = time.monotonic()
        libraries = self._ledger.identity.libraries
        threads, _ = sample_threads(libraries, self._is_idle, in_flight(libraries))
        # Of too many threads, those that wait for a call are kept. The main thread stays first.
        threads[1:] = sorted(threads[1:], key=_is_waiting, reverse=True)[: _MAX_THREADS - 1]
        for limit in _FRAME_LIMITS:
            kept = tuple(_without_our_frames(thread, limit) for thread in threads)
            if self._ledger.trace(Stacks(self._taken_at, kept)):
                return


def _is_waiting(thread: Thread) -> bool:
    return bool(thread.frames) and is_waiting_code(thread.frames[-1].file)


def _without_our_frames(thread: Thread, limit: int) -> Thread:
    frames = [frame for frame in thread.frames if not (frame.library and is_our_file(frame.file))]
    return replace(thread, frames=shortened(frames, limit))
