"""Fetches ranks' stacks in the background, each by the best means that its state allows."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from hangless.monitor._protocol import Inspect, Message
from hangless.monitor.local import _stack_dump as stacks
from hangless.monitor.local._observer import Observer, RankProcess
from hangless.record._snapshot import JobSnapshot, Operation, Stacks, State, Thread
from hangless.system._paths import is_waiting_code

# A watchdog that can answer samples for a quarter of a second at most.
_ANSWER_WITHIN = 0.35
# A verdict waits this long for stacks, so that it still comes within a second of the timeout.
_PATIENCE = 0.75
FRESH_FOR = 1.0
_LEAD, _SETTLED = 5.0, 0.5
_MOST_SPIES = 4
_COMPARED_LINES = 3


def timeout_is_near(job: JobSnapshot) -> bool:
    calls = (call for rank in job.ranks for call in rank.operations if call.waited > _SETTLED)
    return any(c.state is State.PENDING and c.timeout - _LEAD < c.waited < c.timeout for c in calls)


def threads_from_outside(watched: RankProcess, py_spy: str | None) -> list[Thread]:
    """For a rank whose watchdog cannot run."""
    pid, header = watched.peer.pid, watched.header
    libraries = watched.ledger.identity.libraries if watched.ledger else ()
    threads = (
        stacks.spied_threads(py_spy, pid, libraries, native=False) if py_spy and watched.owns_pid() else []
    )
    if threads or watched.stopped or header is None or watched.dump_fd is None:
        return threads
    with watched.dumping:
        return stacks.dumped_threads(
            pid,
            header.dump_signal,
            watched.dump_fd,
            header.watchdog_thread,
            watched.gil_held,
            libraries,
            watched.owns_pid,
        )


class _Inspection:
    def __init__(self) -> None:
        self.began_at = time.monotonic()
        self.ended_at: float | None = None
        self.answered = threading.Event()


class StackCollector:
    def __init__(self, observer: Observer, tell: Callable[[int, Message], bool], wake: Callable[[], None]):
        self._observer = observer
        self._tell = tell
        self._wake = wake
        self._latest: dict[int, _Inspection] = {}
        self._spies = threading.Semaphore(_MOST_SPIES)
        self._py_spy = stacks.find_py_spy()
        self._spied_at: dict[int, float] = {}
        self._native: dict[int, list[Thread]] = {}

    def ready(self, ranks: Iterable[int]) -> bool:
        """Starts on the ranks without fresh stacks. True once there is nothing left worth waiting for."""
        answers = [self._ready(self._observer.ranks[rank]) for rank in ranks if rank in self._observer.ranks]
        return all(answers)

    def list_threads(self, ranks: Iterable[int]) -> None:
        """Only asks their watchdogs, which disturbs no rank."""
        for rank in ranks:
            self._tell(rank, Inspect())

    def ended_within(self, seconds: float) -> set[int]:
        since = time.monotonic() - seconds
        return {rank for rank, latest in self._latest.items() if (latest.ended_at or -math.inf) > since}

    def awaits(self, rank: int) -> bool:
        latest = self._latest.get(rank)
        return latest is not None and latest.ended_at is None and not latest.answered.is_set()

    def on_answer(self, rank: int, answer: Stacks) -> None:
        self._observer.ranks[rank].stacks = answer
        if inspection := self._latest.get(rank):
            inspection.answered.set()
        self._wake()

    def _ready(self, watched: RankProcess) -> bool:
        if not watched.active:
            return True
        now, inspection = time.monotonic(), self._latest.get(watched.peer.rank)
        if inspection is None or now - (inspection.ended_at or now) > FRESH_FOR:
            inspection = self._latest[watched.peer.rank] = _Inspection()
            watched.stacks = None
            asked = not watched.stopped and not watched.gil_held and self._tell(watched.peer.rank, Inspect())
            threading.Thread(target=self._inspect, args=(watched, inspection, asked), daemon=True).start()
        return inspection.ended_at is not None or now - inspection.began_at > _PATIENCE

    def _inspect(self, watched: RankProcess, inspection: _Inspection, asked: bool) -> None:
        try:
            answered = asked and inspection.answered.wait(_ANSWER_WITHIN)
            if watched.ledger:
                self._inspect_from_outside(watched, answered, watched.ledger.identity.libraries)
        finally:
            inspection.ended_at = time.monotonic()
            self._wake()

    def _inspect_from_outside(self, watched: RankProcess, answered: bool, libraries: tuple[str, ...]) -> None:
        """Each stage improves on the one before, so a verdict that cannot wait takes what there is."""
        pid, py_spy = watched.peer.pid, self._py_spy
        if not answered:
            threads = threads_from_outside(watched, py_spy)
            if threads and watched.stacks is None:
                watched.stacks = Stacks(time.monotonic(), tuple(threads))
        if py_spy is None or watched.stacks is None or _waits_for_a_call(watched.stacks):
            return
        with_earlier = self._add_native_frames(watched)
        with self._spies:
            if not watched.owns_pid():
                return
            watched.stacks = replace(
                watched.stacks, workers=tuple(stacks.spied_workers(py_spy, pid, libraries))
            )
        if not with_earlier and not watched.stopped:
            self._spy_native_frames(watched, py_spy, libraries)
            self._add_native_frames(watched)

    def spy_ahead(self, job: JobSnapshot) -> None:
        """Native frames can take seconds to read, so that begins shortly before a timeout."""
        elsewhere = [rank for rank in job.ranks if not any(map(_is_waited_in, rank.operations))]
        known = self._observer.ranks
        for watched in [known[rank.rank] for rank in elsewhere if rank.rank in known][:_MOST_SPIES]:
            recent = job.now - self._spied_at.get(watched.peer.rank, -math.inf) < 2 * _LEAD
            if not recent and watched.active and not watched.stopped and watched.ledger and self._py_spy:
                self._spied_at[watched.peer.rank] = job.now
                arguments = watched, self._py_spy, watched.ledger.identity.libraries
                threading.Thread(target=self._spy_native_frames, args=arguments, daemon=True).start()

    def _spy_native_frames(self, watched: RankProcess, py_spy: str, libraries: tuple[str, ...]) -> None:
        with watched.tracing, self._spies:
            if not watched.owns_pid():
                return
            self._native[watched.peer.rank] = stacks.spied_threads(
                py_spy, watched.peer.pid, libraries, native=True
            )

    def _add_native_frames(self, watched: RankProcess) -> bool:
        """To each thread that is still at the same lines. Returns whether the main thread is."""
        known, native = watched.stacks, self._native.pop(watched.peer.rank, [])
        if known is None or not known.threads:
            return False
        by_lines = {_own_lines(thread): thread.frames for thread in native if _own_lines(thread)}
        threads = tuple(replace(t, frames=by_lines.get(_own_lines(t), t.frames)) for t in known.threads)
        watched.stacks = replace(known, threads=threads)
        return threads[0] != known.threads[0]


def _is_waited_in(call: Operation) -> bool:
    return bool(call.waiters or (call.on_stream and call.timed_waiters)) and not call.queued


def _own_lines(thread: Thread) -> tuple[tuple[str, int], ...]:
    return tuple((frame.file, frame.line) for frame in thread.frames if not frame.library)[-_COMPARED_LINES:]


def _waits_for_a_call(known: Stacks) -> bool:
    """Then its native frames are ours, and tell nothing."""
    frames = known.threads[0].frames if known.threads else ()
    return bool(frames) and is_waiting_code(frames[-1].file)
