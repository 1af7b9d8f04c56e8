"""The processor time that processes and threads have used. /proc counts it only in coarse ticks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable


def cpu_seconds(pid: int) -> float:
    """The CPU time of all of a process's threads. Raises OSError if it is gone."""
    return time.clock_gettime((~pid << 3) | 2)  # As clock_getcpuclockid(3) makes the id.


def thread_cpu_seconds(threads: Iterable[int]) -> dict[int, float]:
    """The CPU time of each of these threads of this process that still exists, by the kernel's id."""
    times = {}
    for thread in threads:
        # This is how Linux numbers the CPU clock of a thread. Unlike `time.pthread_getcpuclockid`, it is
        # safe for one that has ended.
        with contextlib.suppress(OSError):
            times[thread] = time.clock_gettime(~thread << 3 | 6)
    return times


def is_busy(used: float, elapsed: float) -> bool:
    """Whether this much CPU time in `elapsed` seconds is work. Waking now and then to poll takes less."""
    return used > 0.02 * elapsed
