"""Fetches ranks' stacks in the background, each by the best means that its state allows."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from hangless.monitor import _stacks as stacks
from hangless.monitor._observer import Observer, Watched
from hangless.monitor._protocol import Inspect, Message
from hangless.record._snapshot import Stacks

# A watchdog that can answer samples for a tenth of a second.
_ANSWER_WITHIN = 0.35
# A verdict waits this long for stacks, so that it still comes within a second of the timeout.
_PATIENCE = 0.75
_FRESH_FOR = 1.0


class _Inspection:
    def __init__(self) -> None:
        self.began_at = time.monotonic()
        self.ended_at: float | None = None
        self.answered = threading.Event()


class Inspector:
    def __init__(self, observer: Observer, tell: Callable[[int, Message], bool], wake: Callable[[], None]):
        self._observer = observer
        self._tell = tell
        self._wake = wake
        self._latest: dict[int, _Inspection] = {}
        self._spies = threading.Semaphore(4)

    def ready(self, ranks: Iterable[int]) -> bool:
        """Starts on the ranks without fresh stacks. True once there is nothing left worth waiting for."""
        answers = [self._ready(self._observer.ranks[rank]) for rank in ranks if rank in self._observer.ranks]
        return all(answers)

    def on_answer(self, rank: int, answer: Stacks) -> None:
        self._observer.ranks[rank].stacks = answer
        if inspection := self._latest.get(rank):
            inspection.answered.set()
        self._wake()

    def _ready(self, watched: Watched) -> bool:
        if not watched.active:
            return True
        now, inspection = time.monotonic(), self._latest.get(watched.peer.rank)
        if inspection is None or now - (inspection.ended_at or now) > _FRESH_FOR:
            inspection = self._latest[watched.peer.rank] = _Inspection()
            watched.stacks = None
            asked = not watched.stopped and not watched.gil_held and self._tell(watched.peer.rank, Inspect())
            threading.Thread(target=self._inspect, args=(watched, inspection, asked), daemon=True).start()
        return inspection.ended_at is not None or now - inspection.began_at > _PATIENCE

    def _inspect(self, watched: Watched, inspection: _Inspection, asked: bool) -> None:
        try:
            answered = asked and inspection.answered.wait(_ANSWER_WITHIN)
            if watched.ledger:
                self._inspect_from_outside(watched, answered, watched.ledger.identity.libraries)
        finally:
            inspection.ended_at = time.monotonic()
            self._wake()

    def _inspect_from_outside(self, watched: Watched, answered: bool, libraries: tuple[str, ...]) -> None:
        """Each stage improves on the one before, so a verdict that cannot wait takes what there is."""
        pid, header, py_spy = watched.peer.pid, watched.header, stacks.find_py_spy()
        if not answered:
            threads = stacks.spied_threads(py_spy, pid, libraries, native=False) if py_spy else []
            if not threads and not watched.stopped and header and watched.dump_fd is not None:
                threads = stacks.dumped_threads(
                    pid,
                    header.dump_signal,
                    watched.dump_fd,
                    header.watchdog_thread,
                    watched.gil_held,
                    libraries,
                )
            if threads and watched.stacks is None:
                watched.stacks = Stacks(time.monotonic(), tuple(threads))
        if py_spy is None or watched.stacks is None or _waits_for_a_call(watched.stacks):
            return
        with self._spies:
            watched.stacks = replace(
                watched.stacks, workers=tuple(stacks.spied_workers(py_spy, pid, libraries))
            )
            if not watched.stopped:
                self._add_native_frames(watched, watched.stacks, py_spy, libraries)

    @staticmethod
    def _add_native_frames(watched: Watched, known: Stacks, py_spy: str, libraries: tuple[str, ...]) -> None:
        watched.traced_by_us = True
        try:
            native = {
                t.name: t for t in stacks.spied_threads(py_spy, watched.peer.pid, libraries, native=True)
            }
        finally:
            watched.traced_by_us = False
        if not known.moving:  # Otherwise it would show another moment, and no more.
            threads = tuple(replace(t, frames=native.get(t.name, t).frames) for t in known.threads)
            watched.stacks = replace(known, threads=threads)


def _waits_for_a_call(known: Stacks) -> bool:
    """Then its native frames are ours, and tell nothing."""
    frames = known.threads[0].frames if known.threads else ()
    return any(
        "/hangless/engines/" in frame.file or "/hangless/group/" in frame.file for frame in frames[-1:]
    )
