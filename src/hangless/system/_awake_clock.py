"""A clock that stands still while this process is suspended."""

from __future__ import annotations

import threading
import time

# A longer gap between two readings counts as this much. The process cannot have been running all through it.
_MAX_GAP = 1.0


class AwakeClock:
    """It must be read several times a second, from any thread, for as long as it is to keep time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read_at = time.monotonic()
        self._now = 0.0

    def now(self) -> float:
        with self._lock:
            read_at = time.monotonic()
            self._now += min(read_at - self._read_at, _MAX_GAP)
            self._read_at = read_at
            return self._now
