"""Tells threads that are stuck from threads that are busy, over a series of looks at them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection

from hangless.system._procfs import status_of

_MAX_IDLE_CPU_SECONDS = 0.002  # CPU seconds that a thread uses meanwhile.
_MIN_SAMPLES_ASLEEP = 3


def _cpu_times(threads: Collection[int]) -> dict[int, float]:
    times = {}
    for thread in threads:
        with contextlib.suppress(OSError):  # Linux's clock of one thread. Safe even if that has ended.
            times[thread] = time.clock_gettime(~thread << 3 | 6)
    return times


def _is_asleep(thread: int) -> bool:
    """One that waits for a processor, or is paused by a tracer, uses no time either and is not stuck."""
    try:
        status = status_of(os.getpid(), thread)
    except OSError:
        return False
    return status is not None and status.state in "SD"


class ThreadActivity:
    def __init__(self, stacks: object, threads: Collection[int]) -> None:
        """`threads` are the kernel's ids."""
        self.moving: bool | None = None
        self._stacks, self._threads, self._cpu_times = stacks, threads, _cpu_times(threads)
        self._samples_asleep = 0

    def add_sample(self, stacks: object) -> None:
        if self.moving:
            return
        # A loop tends to give up the GIL at one place, so its stacks can all look alike.
        used = [now - self._cpu_times[thread] for thread, now in _cpu_times(self._cpu_times).items()]
        if stacks != self._stacks or max(used, default=0.0) > _MAX_IDLE_CPU_SECONDS:
            self.moving = True
        else:
            self._samples_asleep += all(map(_is_asleep, self._threads))
            self.moving = False if self._samples_asleep >= _MIN_SAMPLES_ASLEEP else None
