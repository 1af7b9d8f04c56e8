"""Tells threads that are stuck from threads that are busy, over a series of samples."""

from __future__ import annotations

import os
from collections.abc import Collection

from hangless.system._cpu_time import thread_cpu_seconds
from hangless.system._procfs import status_of

# A thread that uses more than this since the first sample is moving, even if its stack stays the same.
_MAX_IDLE_CPU_SECONDS = 0.002
# Threads are stuck only if all were asleep in this many samples.
_MIN_SAMPLES_ASLEEP = 3


def _is_asleep(thread: int) -> bool:
    """Whether the kernel shows the thread as sleeping.

    One that waits for a processor, or is paused by a tracer, uses no time either and is not stuck.
    """
    try:
        status = status_of(os.getpid(), thread)
    except OSError:
        return False
    return status is not None and status.state in "SD"


class ThreadActivity:
    """Whether any of some threads is moving, as far as the samples so far show."""

    def __init__(self, stacks: object, threads: Collection[int]) -> None:
        """`stacks` is the first sample, and `threads` are the kernel's ids."""
        self.moving: bool | None = None
        """None while it is not known."""
        self._stacks = stacks
        self._threads = threads
        self._cpu_times = thread_cpu_seconds(threads)
        self._samples_asleep = 0

    def add_sample(self, stacks: object) -> None:
        if self.moving:
            return
        # A loop tends to give up the GIL at one place, so its stacks can all look alike.
        used = [now - self._cpu_times[thread] for thread, now in thread_cpu_seconds(self._cpu_times).items()]
        if stacks != self._stacks or max(used, default=0.0) > _MAX_IDLE_CPU_SECONDS:
            self.moving = True
        else:
            if all(map(_is_asleep, self._threads)):
                self._samples_asleep += 1
            self.moving = False if self._samples_asleep >= _MIN_SAMPLES_ASLEEP else None
