"""One look at the ranks of a host, to see whether any has moved since the last."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from hangless.monitor._protocol import Message, Probe, Probed
from hangless.monitor.idle._reading import Reading, read_from_outside
from hangless.monitor.local import _stack_dump as stack_dump
from hangless.monitor.local._launched_stacks import threads_without_watchdog
from hangless.monitor.local._observer import RankProcess
from hangless.monitor.local._stack_collector import threads_from_outside
from hangless.record._snapshot import Stacks

# A watchdog that runs answers well within this, even with stacks.
_ANSWER_TIMEOUT = 1.0
# Only so many ranks have their child processes' stacks read. Each takes py-spy a moment.
_MAX_RANKS_WITH_WORKERS = 8


def _heartbeat(process: RankProcess) -> int:
    return process.header.heartbeat_at if process.header else 0


class Look:
    """Asks the ranks' watchdogs, and then reads the processes from outside, on a thread of its own.

    The loop may read the public attributes once `is_done` is set.
    """

    def __init__(
        self,
        processes: Sequence[RankProcess],
        probe: Probe,
        before: Mapping[int, Reading],
        send: Callable[[int, Message], bool],
        wake: Callable[[], None],
    ) -> None:
        """`before` has the readings of the last look, if that made any."""
        self.is_done = False
        self.readings: dict[int, Reading] = {}
        self.stacks: dict[int, Stacks] = {}
        self.probe = probe
        # The look's thread writes the first and the loop the second, so neither can undo the other.
        self._has_found_motion = True
        self._was_told_of_motion = False
        self._processes = processes
        self._before = before
        self._wake = wake
        self._py_spy = stack_dump.find_py_spy()
        self._heartbeats = {process.peer.rank: _heartbeat(process) for process in processes}
        self._answers: dict[int, Probed] = {}
        self._asked = {rank.peer.rank for rank in processes if rank.active and send(rank.peer.rank, probe)}
        self._all_answered = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def has_moved(self) -> bool:
        return self._has_found_motion or self._was_told_of_motion

    def on_answer(self, rank: int, answer: Probed) -> None:
        # A watchdog that had to wait for the GIL answers several probes in a row, and reports motion once.
        self._was_told_of_motion |= answer.has_moved
        self._answers[rank] = answer
        if self._asked <= self._answers.keys():
            self._all_answered.set()

    def _run(self) -> None:
        try:
            self._await_answers()
            if not any(map(self._may_have_moved, self._processes)):
                self._has_found_motion = self._read_processes()
            if self.probe.with_stacks and not self.has_moved:
                self._take_stacks()
        finally:
            self.is_done = True
            self._wake()

    def _await_answers(self) -> None:
        # Also for a rank that could not be asked: its heartbeat needs the time to show whether it runs.
        if any(process.active for process in self._processes):
            self._all_answered.wait(_ANSWER_TIMEOUT)

    def _may_have_moved(self, process: RankProcess) -> bool:
        """What the watchdog says. If it cannot run at all, this is False and `_shows_motion` decides."""
        rank = process.peer.rank
        if answer := self._answers.get(rank):
            return answer.has_moved
        return process.active and (not process.ledger or _heartbeat(process) != self._heartbeats[rank])

    def _read_processes(self) -> bool:
        """Returns whether any shows motion since the last look."""
        for process in self._processes:
            self.readings[process.peer.rank] = read_from_outside(process, self._py_spy)
        return any(self._shows_motion(rank) for rank in self.readings if rank in self._before)

    def _shows_motion(self, rank: int) -> bool:
        now, before = self.readings[rank], self._before[rank]
        is_in_loop = rank not in self._answers and now.shows_python_loop_since(before)
        return is_in_loop or now.shows_motion_since(before)

    def _take_stacks(self) -> None:
        for position, process in enumerate(self._processes):
            rank = process.peer.rank
            answer = self._answers.get(rank)
            stacks = answer.stacks if answer else None
            if stacks is None:
                read = threads_from_outside if process.has_watchdog else threads_without_watchdog
                stacks = Stacks(time.monotonic(), tuple(read(process, self._py_spy)))
            if self._py_spy and process.ledger and position < _MAX_RANKS_WITH_WORKERS and process.owns_pid():
                libraries = process.ledger.identity.libraries
                workers = stack_dump.py_spy_children(self._py_spy, process.peer.pid, libraries)
                stacks = replace(stacks, workers=tuple(workers))
            self.stacks[rank] = replace(stacks, moving=False)
