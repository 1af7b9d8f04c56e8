"""Tells whether this rank gets anywhere over some seconds in which it makes no call.

The use of a processor does not show that, since a library's own all-reduce spins while it waits. Nor does a
stack that stays the same, since a loop may spend all its time on one line. So a rank has moved if any of
these holds:

- A thread other than a daemon has been at different lines.
- The main thread has come back to Python from its calls, and the process has been busy.
- The program's other threads have been busy. For those, Python cannot tell a loop from one long call.
"""

from __future__ import annotations

import dis
import threading
import time
import traceback
from collections import Counter
from types import FrameType

from hangless import _native
from hangless.system._cpu_time import is_busy, thread_cpu_seconds
from hangless.system._threads import frames_of_other_threads, is_helper

# A loop that polls is seen between two of its sleeps now and then. Up to this share of samples may be such.
_MAX_STRAY_SHARE = 0.1
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
# A loop with none of these instructions has an empty body.
_WORK_INSTRUCTIONS = ("STORE_", "DELETE_", "FOR_ITER", "POP_TOP", "YIELD_")


def _place() -> int:
    """A hash of the lines that the threads are at. Daemons are left out: they go on while a job is stuck."""
    tops = frames_of_other_threads()
    daemons = {thread.ident for thread in threading.enumerate() if thread.daemon}
    stacks = (traceback.walk_stack(tops[ident]) for ident in sorted(tops.keys() - daemons))
    return hash(tuple((frame.f_code.co_filename, line) for stack in stacks for frame, line in stack))


def _is_in_empty_loop(frame: FrameType) -> bool:
    """Whether the frame spins in a loop such as `while not flag.value: pass`."""
    at = frame.f_lasti
    code = list(dis.get_instructions(frame.f_code))
    loops = [(each.argval, each.offset) for each in code if each.opcode in _JUMPS]
    around = [(first, last) for first, last in loops if first <= at <= last]
    if not around:
        return False
    first, last = min(around, key=lambda loop: loop[1] - loop[0])
    return not any(
        each.opname.startswith(_WORK_INSTRUCTIONS) for each in code if first <= each.offset <= last
    )


class MotionSensor:
    """Answers the monitor's `Probe`. Only the watchdog's thread uses it, and it does nothing unless asked."""

    def __init__(self) -> None:
        self._sampling_until = 0.0
        self._places: Counter[int] = Counter()
        # The rest is as of the last probe.
        self._probed_at = 0.0
        self._usual_place = 0
        self._python_runs = 0
        self._process_seconds = 0.0
        self._thread_seconds: dict[int, float] = {}

    def sample(self) -> None:
        """Notes where the threads are, if the monitor has asked lately. Call it in every round."""
        if time.monotonic() < self._sampling_until:
            self._places[_place()] += 1

    def probe(self, *, is_first: bool, sample_for: float) -> bool:
        """Returns whether the rank may have moved since the last probe, and samples for that much longer."""
        now = time.monotonic()
        was_sampling = now < self._sampling_until
        self._sampling_until = now + sample_for
        if is_first:
            self._places.clear()
        self.sample()
        # Both are called in any case, since each also begins its next measurement.
        signs = self._has_changed_place(), self._has_computed(now - self._probed_at)
        self._probed_at = now
        return not is_first and (any(signs) or not was_sampling)

    def _has_changed_place(self) -> bool:
        places, self._places = self._places, Counter()
        strays = places.total() - places[self._usual_place]
        self._usual_place = max(places, key=places.__getitem__, default=0)
        return strays > _MAX_STRAY_SHARE * places.total()

    def _has_computed(self, elapsed: float) -> bool:
        main = threading.main_thread()
        runs_before, self._python_runs = self._python_runs, _native.count_python_runs()
        process_before = self._process_seconds
        self._process_seconds = time.process_time() - time.thread_time()  # Without the watchdog's own.
        threads_before = self._thread_seconds
        others = (
            each.native_id for each in threading.enumerate() if each is not main and not is_helper(each)
        )
        self._thread_seconds = thread_cpu_seconds(id for id in others if id)

        used_by_others = sum(now - threads_before.get(id, 0.0) for id, now in self._thread_seconds.items())
        if is_busy(used_by_others, elapsed):
            return True
        if self._python_runs == runs_before or not is_busy(self._process_seconds - process_before, elapsed):
            return False
        top = frames_of_other_threads().get(main.ident or 0)
        return top is None or not _is_in_empty_loop(top)
