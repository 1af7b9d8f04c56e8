"""Signs of work that can be read from outside a rank: its child processes, its I/O and its memory."""

from __future__ import annotations

import contextlib
import time
from typing import NamedTuple

from hangless.monitor.local import _stack_dump as stack_dump
from hangless.monitor.local._observer import RankProcess
from hangless.record._snapshot import Thread
from hangless.system import _procfs as procfs
from hangless.system._cpu_time import cpu_seconds, is_busy

# More than this is loading or saving. A watchdog, or a loop that logs while it waits, needs far less.
_MAX_IDLE_BYTES_PER_SECOND = 32 * 1024
_MAX_IDLE_MEMORY_CHANGE = 2**20
# Our own signal for its stack wakes a thread too.
_MAX_IDLE_WAKEUPS = 4


class Reading(NamedTuple):
    """A rank's counters at one moment."""

    at: float
    cpu_seconds: float
    """Of its descendants, such as loader workers and compilers. Once it has no watchdog, also its own."""
    io_bytes: int
    memory: int
    threads: tuple[Thread, ...]
    """Its stacks if it has no watchdog, and py-spy can read them."""
    wakeups: int
    """How often its main thread has woken, if it has no watchdog and its stacks cannot be read."""
    own_cpu_seconds: float = 0.0
    main_sleeps: int = 0
    """How often its main thread has slept. Like `own_cpu_seconds`, it is read only if it has a watchdog."""

    def shows_python_loop_since(self, before: Reading) -> bool:
        """Whether a rank whose watchdog cannot answer has gone from one long call to the next.

        After each call that holds the GIL, the main thread hands that to the waiting watchdog, and sleeps.
        """
        has_computed = is_busy(self.own_cpu_seconds - before.own_cpu_seconds, self.at - before.at)
        return has_computed and self.main_sleeps > before.main_sleeps

    def shows_motion_since(self, before: Reading) -> bool:
        elapsed = self.at - before.at
        return (
            is_busy(abs(self.cpu_seconds - before.cpu_seconds), elapsed)
            or abs(self.io_bytes - before.io_bytes) > _MAX_IDLE_BYTES_PER_SECOND * elapsed
            or abs(self.memory - before.memory) > _MAX_IDLE_MEMORY_CHANGE
            or self.threads[:1] != before.threads[:1]
            or self.wakeups - before.wakeups > _MAX_IDLE_WAKEUPS
        )


def read_from_outside(process: RankProcess, py_spy: str | None) -> Reading:
    """Reads a rank without pausing it. It can take a while, so the loop must not call it."""
    import psutil  # Here, so that the monitor of a job that keeps making calls never loads it.

    pid = process.peer.pid
    has_watchdog = process.has_watchdog
    family = []
    cpu = 0.0
    own_cpu = 0.0
    io_bytes = 0
    memory = 0
    with contextlib.suppress(psutil.Error):
        rank = psutil.Process(pid)
        memory = rank.memory_info().rss
        family = [rank, *rank.children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.Error, OSError):
            if member.pid != pid or not has_watchdog:
                cpu += cpu_seconds(member.pid)
            else:
                own_cpu = cpu_seconds(pid)
            times = member.cpu_times()
            cpu += times.children_user + times.children_system  # Of those that have ended.
            if hasattr(member, "io_counters"):  # Not every kernel keeps them.
                counters = member.io_counters()
                io_bytes += counters.read_chars + counters.write_chars
    at = time.monotonic()
    if has_watchdog:
        return Reading(at, cpu, io_bytes, memory, (), 0, own_cpu, procfs.times_slept(pid, pid))
    threads = []
    if py_spy and process.ledger and process.owns_pid():
        threads = stack_dump.py_spy_threads(py_spy, pid, process.ledger.identity.libraries, native=False)
    # A thread that polls holds the GIL now and then, which is no change of place.
    places = tuple(Thread(thread.name, thread.frames) for thread in threads)
    return Reading(at, cpu, io_bytes, memory, places, 0 if threads else procfs.times_slept(pid, pid))
