"""Ends the ranks of a watched job that is proved to have failed. Torch would leave them waiting."""

from __future__ import annotations

import signal
import time
from typing import NamedTuple

from hangless.cli.run._attempt import Attempt
from hangless.record._snapshot import RankSnapshot, State

# A rank that is blocked in a call of torch's never runs its Python handler of SIGTERM, and is killed after
# this. One that has raised gets as long to exit by itself.
_EXIT_TIMEOUT = 2.0


class _Schedule(NamedTuple):
    """When a rank gets each signal, in seconds from the verdict."""

    terminate_at: float
    kill_at: float


def _schedule_for(rank: RankSnapshot | None, has_got_error: bool, shutdown_grace: float) -> _Schedule:
    """The schedule of a rank, for the time in which it is not handling an error."""
    if rank and rank.left and not rank.left.failure:  # It may be saving its work.
        return _Schedule(shutdown_grace, shutdown_grace + _EXIT_TIMEOUT)
    if has_got_error or (rank and rank.left):
        return _Schedule(_EXIT_TIMEOUT, 2 * _EXIT_TIMEOUT)
    is_blocked = rank is not None and any(call.state is not State.DONE for call in rank.operations)
    return _Schedule(0.0, min(_EXIT_TIMEOUT, shutdown_grace) if is_blocked else shutdown_grace)


class RankEnder:
    """Sends each rank of this host SIGTERM, and then SIGKILL."""

    def __init__(self, attempt: Attempt, shutdown_grace: float) -> None:
        self._attempt = attempt
        self._began_at = time.monotonic()
        self._while_handling = _Schedule(shutdown_grace, shutdown_grace + _EXIT_TIMEOUT)
        self._terminated: set[int] = set()
        snapshots = attempt.snapshots()
        states = {
            arrival.launcher_rank: rank
            for arrival in attempt.arrivals()
            for rank in (snapshots[arrival.job].ranks if arrival.job in snapshots else ())
            if rank.rank == arrival.rank
        }
        handling = attempt.handling_error()
        self._schedules = {
            rank: _schedule_for(states.get(rank), rank in handling, shutdown_grace) for rank in attempt.pids
        }

    def step(self) -> bool:
        """Sends the signals that are due. Returns whether all ranks have ended."""
        elapsed = time.monotonic() - self._began_at
        running = self._attempt.running
        handling = self._attempt.handling_error().keys() - self._terminated
        for rank in running:
            schedule = self._while_handling if rank in handling else self._schedules[rank]
            if elapsed >= schedule.kill_at:
                self._attempt.send_signal(rank, signal.SIGKILL)
            elif elapsed >= schedule.terminate_at and rank not in self._terminated:
                self._terminated.add(rank)
                self._schedules[rank] = schedule
                self._attempt.send_signal(rank, signal.SIGTERM)
                self._attempt.send_signal(rank, signal.SIGCONT)  # Or a stopped rank would never get it.
        if not running:
            for rank in self._terminated:  # If the rank was a shell script, its Python may be left.
                self._attempt.send_signal(rank, signal.SIGKILL)
        return not running
