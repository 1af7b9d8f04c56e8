"""Collects ranks' stacks in the background, each by the best means that the rank's state allows.

First the rank's watchdog is asked. If it cannot run, py-spy reads the stacks from outside, and failing
that a signal makes the rank dump them. Where py-spy works, it then adds the stacks of child processes,
such as data loader workers, and native frames.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from hangless.monitor._protocol import Inspect, Message
from hangless.monitor.local import _stack_dump as stack_dump
from hangless.monitor.local._launched_stacks import threads_without_watchdog
from hangless.monitor.local._observer import Observer, RankProcess
from hangless.record._snapshot import POINT_TO_POINT, JobSnapshot, Operation, Stacks, State, Thread
from hangless.system._paths import is_waiting_code

# After this, the stacks are read from outside. A watchdog that runs samples for a quarter second at most.
_WATCHDOG_TIMEOUT = 0.35
# After this, a verdict goes out with what there is, so that it comes within a second of the timeout.
_STACKS_TIMEOUT = 0.75
# Stacks that are older than this are collected again.
MAX_STACK_AGE = 1.0
# Native frames can take seconds to read, so that begins this long before a call times out.
_PREFETCH_LEAD_TIME = 5.0
# A call that has waited for less is not taken to be near its timeout, however short that is.
_MIN_WAIT_FOR_PREFETCH = 0.5
# For native frames and child processes, which are slow to read. A rank's Python stack takes no slot.
_MAX_PY_SPY_PROCESSES = 4
# Two readings show a thread at the same place if this many of its innermost user frames are equal.
_COMPARED_FRAMES = 3
# The files of torch from which a thread waits in C++ for a call's future, as DDP does in a backward pass.
_FUTURE_WAITS = ("/torch/autograd/graph.py", "/torch/futures/__init__.py")


def timeout_is_near(job: JobSnapshot) -> bool:
    """Whether some call will time out soon enough for native frames to be read in advance."""
    return any(
        call.state is State.PENDING and call.timeout - _PREFETCH_LEAD_TIME < call.waited < call.timeout
        for rank in job.ranks
        for call in rank.operations
        if call.waited > _MIN_WAIT_FOR_PREFETCH
    )


def threads_from_outside(process: RankProcess, py_spy: str | None) -> list[Thread]:
    """Reads the stacks of a rank whose watchdog cannot run. It blocks, so the loop must not call it."""
    if process.ledger is None:
        return threads_without_watchdog(process, py_spy)
    pid = process.peer.pid
    header = process.header
    libraries = process.ledger.identity.libraries
    if py_spy and process.owns_pid():
        threads = stack_dump.py_spy_threads(py_spy, pid, libraries, native=False)
        if threads:
            return threads
    if process.stopped or header is None or process.dump_fd is None:  # It cannot answer a signal.
        return []
    with process.dump_lock:
        return stack_dump.dump_threads(process, header, process.dump_fd, libraries)


class _Collection:
    """One attempt to collect a rank's stacks, which has a thread of its own."""

    def __init__(self, calls: Iterable[Operation]) -> None:
        self.has_awaited_call = any(map(_is_waited_for, calls))
        self.began_at = time.monotonic()
        self.ended_at: float | None = None
        self.answered = threading.Event()
        """Set when the rank's watchdog has sent its stacks."""


class StackCollector:
    """Collects stacks for verdicts and warnings, and stores them in each rank's `RankProcess.stacks`.

    Its threads only ever replace that attribute as a whole, so the loop reads it without a lock.
    """

    def __init__(self, observer: Observer, send: Callable[[int, Message], bool], wake: Callable[[], None]):
        self._observer = observer
        self._send = send
        self._wake = wake
        self._latest: dict[int, _Collection] = {}
        self._py_spy = stack_dump.find_py_spy()
        self._py_spy_slots = threading.Semaphore(_MAX_PY_SPY_PROCESSES)
        self._prefetched_at: dict[int, float] = {}
        self._native_threads: dict[int, list[Thread]] = {}

    def collect(self, ranks: Iterable[int]) -> bool:
        """Begins to collect for those ranks that have no recent stacks.

        Returns True once there is nothing left that is worth waiting for. Call it again until then.
        """
        known = self._observer.ranks
        are_done = [self._collect_one(known[rank]) for rank in ranks if rank in known]  # A list: start all.
        return all(are_done)

    def ask_watchdogs(self, ranks: Iterable[int]) -> None:
        """Only asks these ranks' watchdogs for their stacks, which pauses and signals no rank."""
        for rank in ranks:
            self._send(rank, Inspect())

    def collected_within(self, seconds: float) -> set[int]:
        """The ranks whose collection has ended in the last `seconds`."""
        since = time.monotonic() - seconds
        return {rank for rank, latest in self._latest.items() if (latest.ended_at or -math.inf) > since}

    def awaits(self, rank: int) -> bool:
        """Whether a collection is under way that has had no answer from this rank's watchdog."""
        latest = self._latest.get(rank)
        return latest is not None and latest.ended_at is None and not latest.answered.is_set()

    def on_answer(self, rank: int, stacks: Stacks) -> None:
        """Takes the stacks that a watchdog has sent."""
        self._observer.ranks[rank].stacks = stacks  # First: the thread reads them once the event is set.
        if collection := self._latest.get(rank):
            collection.answered.set()
        self._wake()

    def prefetch_native_frames(self, job: JobSnapshot) -> None:
        """Begins to read native frames of a few ranks that wait in no call, and so may soon be blamed."""
        known = self._observer.ranks
        not_waiting = [rank.rank for rank in job.ranks if not any(map(_is_waited_for, rank.operations))]
        for process in [known[rank] for rank in not_waiting if rank in known][:_MAX_PY_SPY_PROCESSES]:
            last_at = self._prefetched_at.get(process.peer.rank, -math.inf)
            is_recent = job.now - last_at < 2 * _PREFETCH_LEAD_TIME
            if not is_recent and process.active and not process.stopped and process.ledger and self._py_spy:
                self._prefetched_at[process.peer.rank] = job.now
                arguments = process, self._py_spy, process.ledger.identity.libraries
                threading.Thread(target=self._read_native_frames, args=arguments, daemon=True).start()

    def _collect_one(self, process: RankProcess) -> bool:
        if not process.active:
            return True
        rank = process.peer.rank
        now = time.monotonic()
        collection = self._latest.get(rank)
        if collection is None or now - (collection.ended_at or now) > MAX_STACK_AGE:
            collection = _Collection(process.ledger.snapshot().operations if process.ledger else ())
            self._latest[rank] = collection
            process.stacks = None
            was_asked = not process.stopped and not process.gil_held and self._send(rank, Inspect())
            threading.Thread(target=self._run, args=(process, collection, was_asked), daemon=True).start()
        return collection.ended_at is not None or now - collection.began_at > _STACKS_TIMEOUT

    def _run(self, process: RankProcess, collection: _Collection, was_asked: bool) -> None:
        """The body of a collection's thread."""
        try:
            has_answered = was_asked and collection.answered.wait(_WATCHDOG_TIMEOUT)
            if process.ledger:
                self._read_from_outside(process, collection, has_answered, process.ledger.identity.libraries)
            elif threads := threads_from_outside(process, self._py_spy):
                process.stacks = Stacks(time.monotonic(), tuple(threads))
        finally:
            collection.ended_at = time.monotonic()
            self._wake()

    def _read_from_outside(
        self, process: RankProcess, collection: _Collection, has_answered: bool, libraries: tuple[str, ...]
    ) -> None:
        """Improves the rank's stacks in stages, so that a verdict that cannot wait takes what there is."""
        py_spy = self._py_spy
        if not has_answered:
            threads = threads_from_outside(process, py_spy)
            if threads and process.stacks is None:  # The watchdog may have answered in the meantime.
                process.stacks = Stacks(time.monotonic(), tuple(threads))
        if py_spy is None or process.stacks is None or _waits_for_a_call(process.stacks, collection):
            return
        used_prefetched = self._merge_native_frames(process)
        with self._py_spy_slots:
            if not process.owns_pid():
                return
            process.stacks = replace(
                process.stacks, workers=tuple(stack_dump.py_spy_children(py_spy, process.peer.pid, libraries))
            )
        if not used_prefetched and not process.stopped:
            self._read_native_frames(process, py_spy, libraries)
            self._merge_native_frames(process)

    def _read_native_frames(self, process: RankProcess, py_spy: str, libraries: tuple[str, ...]) -> None:
        with process.trace_lock, self._py_spy_slots:
            if process.owns_pid():  # Checked after the wait for the locks, since py-spy pauses that pid.
                self._native_threads[process.peer.rank] = stack_dump.py_spy_threads(
                    py_spy, process.peer.pid, libraries, native=True
                )

    def _merge_native_frames(self, process: RankProcess) -> bool:
        """Adds the native frames that were read to each thread that is still at the same lines.

        Returns whether the main thread got any.
        """
        stacks = process.stacks
        native = self._native_threads.pop(process.peer.rank, [])
        if stacks is None or not stacks.threads:
            return False
        frames_at = {_user_lines(thread): thread.frames for thread in native if _user_lines(thread)}
        threads = tuple(
            replace(thread, frames=frames_at.get(_user_lines(thread), thread.frames))
            for thread in stacks.threads
        )
        process.stacks = replace(stacks, threads=threads)
        return threads[0] != stacks.threads[0]


def _is_waited_for(call: Operation) -> bool:
    # A program may leave the future of a receive pending for as long as it runs.
    has_future = call.has_future and call.kind not in POINT_TO_POINT
    is_awaited = bool(call.waiters or call.timed_waiters or has_future)
    return is_awaited and call.state is State.PENDING and not call.queued


def _user_lines(thread: Thread) -> tuple[tuple[str, int], ...]:
    """The innermost lines of the user's code on a thread's stack."""
    return tuple((frame.file, frame.line) for frame in thread.frames if not frame.library)[-_COMPARED_FRAMES:]


def _waits_for_a_call(stacks: Stacks, collection: _Collection) -> bool:
    """Whether the main thread waits for a call. Its native frames then tell nothing, and it is not paused."""
    frames = stacks.threads[0].frames if stacks.threads else ()
    file = frames[-1].file if frames else ""
    return is_waiting_code(file) or (collection.has_awaited_call and file.endswith(_FUTURE_WAITS))
