"""Measures for how long this host's ranks have been still: with no call, no `grace` and no motion.

Calls show in the ledgers' headers, which the monitor reads anyway. Only after some time without one does a
`Look` check for motion, and then at that interval. Time counts as still only between two looks that agree.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Hashable

from msgspec.structs import replace

from hangless.monitor._protocol import Message, Probe, Probed
from hangless.monitor.idle._look import Look
from hangless.monitor.idle._reading import Reading
from hangless.monitor.local._observer import MAX_COUNTED_GAP, Observer, RankProcess
from hangless.monitor.net._idle_messages import Idleness
from hangless.monitor.net._messages import MAX_HISTORY
from hangless.monitor.net._rank_ranges import to_ranges
from hangless.monitor.shrink._waiters import Waiters
from hangless.record import _layout as layout
from hangless.record._open_files import grace_ends, identities_held_by, ledgers_held_by
from hangless.record._reader import read_header
from hangless.record._snapshot import RankSnapshot, Stacks, State
from hangless.system._procfs import parent_of

# So many looks fit in `warn_after` or `idle_timeout`, whichever is shorter, within limits.
_LOOKS_PER_LIMIT = 6
_MIN_LOOK_INTERVAL = 0.5
_MAX_LOOK_INTERVAL = 10.0
# A watchdog stops sampling if the next look is this much overdue.
_SAMPLING_MARGIN = 15.0
# Stacks serve for this long, so that those of all hosts can be put together.
_MAX_STACK_AGE = 10.0
# How often the ranks that have left are checked for having joined another job.
_OTHER_JOB_INTERVAL = 1.0


def _is_in_a_call(rank: RankSnapshot) -> bool:
    """Whether the rank waits for a call, whose own timeout then applies."""
    calls = (call for call in rank.operations if call.state is State.PENDING)
    return not rank.left and any(call.waiters or call.waited for call in calls)


def _calls_in_any_job(pid: int) -> list[tuple[int, int]]:
    """What changes whenever a process makes a call or waits in one, also in a side group's job."""
    marks = []
    for path, _ in ledgers_held_by(pid):
        with contextlib.suppress(OSError, layout.UnreadableError), open(path, "rb") as ledger:
            header = read_header(ledger.fileno())
            marks.append((header.changed_at, header.stalled_at))
    return marks


def _has_joined_another_job(process: RankProcess) -> bool:
    has_closed_ledger = process.header and process.header.phase in (layout.CLOSED_CLEANLY, layout.CLOSED)
    return bool(has_closed_ledger) and any(ledgers_held_by(process.peer.pid))


def _is_started_by_a_rank(pid: int) -> bool:
    """Whether the process descends from a rank of another job, as a server that a trainer starts does."""
    while pid := parent_of(pid):
        if any(identity.pid == pid for identity in identities_held_by(pid)):
            return True
    return False


class IdleWatch:
    """This host's part in finding an idle job. It follows each rank until its process ends."""

    def __init__(
        self,
        observer: Observer,
        waiters: Waiters,
        send: Callable[[int, Message], bool],
        wake: Callable[[], None],
    ) -> None:
        self._observer = observer
        self._waiters = waiters
        self._send = send
        self._wake = wake
        # Seconds for which this monitor has run. The times below are on this clock, so that a suspension
        # counts toward nothing.
        self._clock = 0.0
        self._polled_at = time.monotonic()
        self._call_marks: list[Hashable] = []
        self._look_marks: object = None
        self._changed_at = 0.0
        self._look: Look | None = None
        self._looked_at = 0.0
        self._is_first_look = True
        self._readings: dict[int, Reading] = {}
        self._still_since: float | None = None
        self._still_for = 0.0
        self._wants_stacks = False
        self._stacks: dict[int, Stacks] = {}
        self._stacks_at = -math.inf
        self._is_in_another_job = False
        self._other_jobs_checked_at = -math.inf

    @property
    def _remaining(self) -> list[RankProcess]:
        return [process for _, process in sorted(self._observer.ranks.items()) if not process.death]

    def _limits(self) -> tuple[float, float]:
        """`warn_after` and `idle_timeout`: the shortest that any rank here has."""
        ledgers = [process.ledger for process in self._observer.ranks.values() if process.ledger]
        if self._observer.job.role or not ledgers:  # Side groups and helpers wait for work by design.
            return math.inf, math.inf
        identities = [ledger.identity for ledger in ledgers]
        return min(each.warn_after for each in identities), min(each.idle_timeout for each in identities)

    @property
    def is_still(self) -> bool:
        return self._still_for > 0

    def idleness(self) -> Idleness:
        """What the judge needs to know of this host."""
        remaining = [process.peer.rank for process in self._remaining]
        has_ended_well = (
            not any(process.active for process in self._remaining) and self._observer.ended_well()
        )
        return Idleness(
            self._still_for if remaining else self._clock - self._changed_at,
            to_ranges(remaining),
            to_ranges(sorted(self._observer.ranks.keys() - remaining)),
            *self._limits(),
            has_finished=has_ended_well and not self._is_in_another_job,
        )

    def snapshots_with_stacks(self) -> tuple[RankSnapshot, ...] | None:
        """The ranks' snapshots once a new look has taken their stacks, and None until then."""
        if self._remaining and self._clock > self._stacks_at + _MAX_STACK_AGE:
            self._wants_stacks = True
            return None
        ranks = self._observer.snapshot(MAX_HISTORY // self._observer.job.world_size).ranks
        return tuple(replace(rank, stacks=self._stacks.get(rank.rank)) for rank in ranks)

    def on_answer(self, rank: int, answer: Probed) -> None:
        if self._look:
            self._look.on_answer(rank, answer)
        elif answer.has_moved:  # It is too late for its look, but must not be lost.
            self._on_motion()

    def poll(self) -> None:
        """Does what is due. Call it in every step of the loop."""
        before, self._polled_at = self._polled_at, time.monotonic()
        self._clock += min(self._polled_at - before, MAX_COUNTED_GAP)
        limit = min(self._limits())
        if math.isinf(limit):
            return
        self._check_processes()
        remaining = self._remaining
        marks = [_call_marks(process) for process in remaining]
        is_excused = (
            self._is_in_another_job or self._waiters.has_any or any(each.stopped for each in remaining)
        )
        if marks != self._call_marks or is_excused:
            self._call_marks = marks
            self._start_over()
        elif self._look and self._look.is_done:
            self._finish_look(self._look)
        elif remaining and not self._look:
            interval = min(max(limit / _LOOKS_PER_LIMIT, _MIN_LOOK_INTERVAL), _MAX_LOOK_INTERVAL)
            if self._clock >= self._looked_at + (_MIN_LOOK_INTERVAL if self._wants_stacks else interval):
                self._begin_look(interval)

    def _check_processes(self) -> None:
        """Finds the changes that no silent heartbeat gives away: a rank resumes, or has left the job."""
        for process in self._remaining:
            if process.stopped or not process.active:
                process.probe()
        if self._clock >= self._other_jobs_checked_at + _OTHER_JOB_INTERVAL:
            self._other_jobs_checked_at = self._clock
            left = (process for process in self._remaining if not process.active)
            self._is_in_another_job = any(map(_has_joined_another_job, left))

    def _on_motion(self) -> None:
        self._still_since = None
        self._still_for = 0.0
        self._wants_stacks = False
        self._stacks_at = -math.inf

    def _start_over(self) -> None:
        """Forgets all looks, and puts off the next."""
        self._on_motion()
        self._changed_at = self._clock
        self._looked_at = self._clock
        self._look = None
        self._is_first_look = True
        self._readings = {}

    def _begin_look(self, interval: float) -> None:
        job = self._observer.snapshot()
        ranks = [rank for rank in job.ranks if not rank.death]
        graces = [grace for rank in ranks for grace in rank.graces]
        ends = [grace.began_at + grace.seconds for grace in graces if grace.ended_at is None]
        ends += [end for rank in ranks for end in grace_ends(rank.pid)]
        marks_before = self._look_marks
        self._look_marks = graces, ends, [_calls_in_any_job(rank.pid) for rank in ranks]
        has_changed = not self._is_first_look and marks_before != self._look_marks
        # A rank's children may wait for work by design. If they are stuck, that rank's own job is idle.
        is_excused = any(end > job.now for end in ends) or any(_is_started_by_a_rank(r.pid) for r in ranks)
        if has_changed or is_excused or any(map(_is_in_a_call, ranks)):
            self._start_over()
            return
        probe = Probe(self._is_first_look, interval + _SAMPLING_MARGIN, self._wants_stacks)
        self._look = Look(self._remaining, probe, self._readings, self._send, self._wake)
        self._looked_at = self._clock
        self._is_first_look = False

    def _finish_look(self, look: Look) -> None:
        self._look = None
        self._readings = look.readings
        if look.has_moved:
            self._on_motion()
        elif self._still_since is None:
            self._still_since = self._looked_at
        else:
            self._still_for = self._looked_at - self._still_since
            if look.probe.with_stacks:
                self._wants_stacks = False
                self._stacks = look.stacks
                self._stacks_at = self._clock


def _call_marks(process: RankProcess) -> Hashable:
    """What changes whenever the rank makes a call, waits in one, or leaves."""
    header = process.header
    return process.peer.rank, process.active, header and (header.changed_at, header.stalled_at)
