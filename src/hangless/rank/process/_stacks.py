"""The stacks of this rank's threads: taken by the watchdog, or dumped on a signal while the GIL is held."""

from __future__ import annotations

import faulthandler
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from hangless import _native
from hangless.compat._fsdp import fsdp_module
from hangless.rank._errors import in_flight
from hangless.rank.process._thread_activity import ThreadActivity
from hangless.record._frames import frames_of, sanitize
from hangless.record._snapshot import Failure, Frame, Stacks, Thread
from hangless.system._procfs import has_signal_handler
from hangless.system._threads import frames_of_other_threads, is_helper

# Threads are sampled several times, to tell whether they move.
_MIN_SAMPLES = 4
_SAMPLE_INTERVAL = 0.025
# After this, whether they move is reported as unknown. The monitor waits only a little longer for an answer.
_SAMPLING_TIMEOUT = 0.22
# Over all threads. It bounds the size of the answer.
_MAX_FRAMES = 400
# Other libraries' threads that issue no collectives, by the file and function that they run.
_LIBRARY_HELPERS = (
    ("/tqdm/_monitor.py", "run"),
    ("/utils/data/_utils/pin_memory.py", "_pin_memory_loop"),
    ("/multiprocessing/queues.py", "_feed"),
    ("/multiprocessing/resource_sharer.py", "_serve"),
    ("/_inductor/compile_worker/subproc_pool.py", "_read_thread"),
    ("/_inductor/compile_worker/timer.py", "check"),
    ("/tensorboard/summary/writer/event_file_writer.py", "run"),
)
# An executor's thread that is here has no task, and only another thread can give it one.
_IDLE_EXECUTOR = ("/concurrent/futures/thread.py", "_worker")


def _is_at(frame: Frame, place: tuple[str, str]) -> bool:
    """Whether the frame is in that file and function."""
    return frame.function == place[1] and frame.file.endswith(place[0])


def _is_library_helper(frames: Sequence[Frame]) -> bool:
    """Whether this is the stack of another library's thread that cannot issue a collective."""
    if frames and _is_at(frames[-1], _IDLE_EXECUTOR):
        return True
    return any(_is_at(frame, place) for frame in frames[:5] for place in _LIBRARY_HELPERS)


def sample_threads(
    libraries: Sequence[str], is_idle: Callable[[threading.Thread], bool], handled: Mapping[int, Failure]
) -> tuple[list[Thread], list[int]]:
    """The other threads that could issue a collective, and the kernel's ids of those that Python knows.

    The main thread comes first. `handled` is what `in_flight` has found.
    """
    # Listed before and after, so that a helper that starts or ends meanwhile is still known as one.
    before = threading.enumerate()
    tops = frames_of_other_threads()
    known = {thread.ident: thread for thread in (*before, *threading.enumerate())}
    main = threading.main_thread().ident
    threads = []
    ids = []
    for ident, top in sorted(tops.items(), key=lambda item: item[0] != main):
        walk = list(traceback.walk_stack(top))
        frames = frames_of(reversed(walk), libraries)
        thread = known.get(ident)
        is_our_helper = thread is not None and (is_helper(thread) or is_idle(thread))
        if ident != main and (is_our_helper or _is_library_helper(frames)):
            continue
        name = sanitize(thread.name if thread else f"thread {ident}", 100)
        module = sanitize(fsdp_module(frame for frame, _ in walk), 200)
        threads.append(Thread(name, frames, handling=handled.get(ident), module=module))
        if thread and thread.native_id:
            # After a fork, Python may keep the parent's id for the main thread.
            ids.append(os.getpid() if ident == main else thread.native_id)
    return threads, ids


def take_stacks(libraries: Sequence[str], is_idle: Callable[[threading.Thread], bool]) -> Stacks:
    """The stacks of the threads that could issue a collective, and whether they move.

    It samples for a moment, and for longer while that is unclear.
    """
    began_at = time.monotonic()
    taken_at = began_at
    handled = in_flight(libraries)
    first, ids = sample_threads(libraries, is_idle, handled)
    samples = [first]
    activity = ThreadActivity(first, ids)
    while len(samples) < _MIN_SAMPLES or (
        activity.moving is None and taken_at - began_at < _SAMPLING_TIMEOUT
    ):
        time.sleep(_SAMPLE_INTERVAL)
        taken_at = time.monotonic()
        samples.append(sample_threads(libraries, is_idle, handled)[0])
        activity.add_sample(samples[-1])
    # A helper that was at work in any sample may be again.
    threads = max(reversed(samples), key=len)
    kept = []
    room = _MAX_FRAMES
    for thread in threads[:_MAX_FRAMES]:
        kept.append(thread if len(thread.frames) <= room else replace(thread, frames=()))
        room -= len(kept[-1].frames)
    return Stacks(taken_at, tuple(kept), complete=len(kept) == len(threads), moving=activity.moving)


class StackDump:
    """A signal on which a thread writes its own stack to a file in memory, with or without the GIL.

    The monitor sends it when the watchdog cannot answer. It must be one that the program does not use.
    """

    def __init__(self) -> None:
        self.fd = _native.memfd("hangless-stack")
        # SIGURG is ignored by default, so one that comes too late does no harm.
        free = (number for number in (signal.SIGURG, signal.SIGRTMAX - 3) if self._is_free(number))
        self._number = next(free, 0)
        if self._number:
            # One thread only: dumping the others from a signal handler crashes if they come and go.
            faulthandler.register(self._number, self.fd, all_threads=False)

    @staticmethod
    def _is_free(number: int) -> bool:
        return signal.getsignal(number) == signal.SIG_DFL and not has_signal_handler(os.getpid(), number)

    @property
    def number(self) -> int:
        """The signal's number. 0 if none was free, or if the program has taken it since."""
        return self._number if self._number and signal.getsignal(self._number) == signal.SIG_DFL else 0

    def close(self) -> None:
        """Gives the signal back, and keeps any handler that the program has set for it meanwhile."""
        if self._number:
            theirs = signal.getsignal(self._number)
            if theirs == signal.SIG_DFL:
                faulthandler.unregister(self._number)
            elif threading.current_thread() is threading.main_thread():
                faulthandler.unregister(self._number)
                signal.signal(self._number, theirs)  # Unregistering has removed it.
        os.close(self.fd)
