"""Logs each warning once, through one rank for the whole job, and logs the end of each stall too.

A server stalls at the same place at every pause. So once a stall has recovered, another at its place is
logged only if it lasts much longer, and then in one line.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from hangless.diagnosis._event import event_of
from hangless.diagnosis._evidence import innermost
from hangless.diagnosis._finding import Finding
from hangless.diagnosis._notices import recovery_notice, repeat_notice
from hangless.monitor.verdicts._verdict_events import Publish, publish_nothing
from hangless.record._events import Event, EventKind, followed_by, new_event
from hangless.record._snapshot import JobSnapshot, Membership, Operation, RankSnapshot, State
from hangless.record._verdict import Area, Cause

_CallId = tuple[int, int]  # A rank, and the call's id on that rank.
# A warning that is addressed to this is printed by the monitor.
_NO_RANK = -1
# A stall is logged again once it lasts this many times as long as the last that was logged at its place.
_REPEAT_FACTOR = 2


@dataclass
class _Stall:
    """A stall that has been found, and has not ended yet."""

    finding: Finding
    calls: frozenset[_CallId]
    """The stall is over when none of these is pending."""
    began_at: float
    place: Hashable
    """Equal for stalls in which the same lines wait for the same ranks, and those are at the same lines."""
    event: Event | None = None
    """Its warning, once that has been logged."""

    def is_over(self, index: _SnapshotIndex) -> bool:
        return self.calls.isdisjoint(index.stalled_calls(self.finding))


def responsive_ranks(job: JobSnapshot) -> set[int]:
    """The ranks whose watchdogs can act on a message."""
    return {
        rank.rank
        for rank in job.ranks
        if not (rank.death or rank.left or rank.stopped or rank.gil_held or rank.silence)
    }


class _SnapshotIndex:
    """Look-ups in one snapshot. A large job may have a finding for each host, so none may search it all."""

    def __init__(self, job: JobSnapshot) -> None:
        self.job = job

    @cached_property
    def _stalled_by_group(self) -> dict[str, dict[_CallId, Operation]]:
        stalled: dict[str, dict[_CallId, Operation]] = defaultdict(dict)
        for rank in self.job.ranks:
            for call in rank.operations:
                if call.waited > 0 and call.state is State.PENDING:
                    stalled[call.group][rank.rank, call.id] = call
        return stalled

    def stalled_calls(self, finding: Finding) -> dict[_CallId, Operation]:
        """The calls that wait in the finding's groups."""
        return {id: call for key in finding.groups for id, call in self._stalled_by_group[key].items()}

    @cached_property
    def failed_calls(self) -> set[_CallId]:
        calls = ((rank.rank, call) for rank in self.job.ranks for call in rank.operations)
        return {(rank, call.id) for rank, call in calls if call.state is State.FAILED}

    @cached_property
    def _resting_lines(self) -> dict[int, str]:
        """The line of each rank's main thread, unless that runs and so may be caught at any line."""
        stacks = {rank.rank: rank.stacks for rank in self.job.ranks if rank.stacks}
        return {
            rank: innermost(own.threads[0]) for rank, own in stacks.items() if own.threads and not own.moving
        }

    def place_of(self, finding: Finding) -> Hashable:
        """See `_Stall.place`."""
        waiting = frozenset((call.kind, call.site) for call in self.stalled_calls(finding).values())
        awaited = frozenset((rank, self._resting_lines.get(rank)) for rank in finding.verdict.culprits)
        return finding.verdict.cause, waiting, awaited

    @cached_property
    def responsive_ranks(self) -> set[int]:
        return responsive_ranks(self.job)

    @cached_property
    def interrupted_groups(self) -> set[str]:
        """The groups that some member has aborted, failed, crashed in, or left while it was needed."""
        keys = {call.group for rank in self.job.ranks for call in rank.operations if call.error}
        views = [(rank, group) for rank in self.job.ranks for group in rank.groups]
        furthest: dict[str, int] = {}
        for _, group in views:
            furthest[group.key] = max(group.issued, furthest.get(group.key, group.issued))
        for rank, group in views:
            has_left_calls = group.left and group.completed < group.issued
            if group.abort or group.verdict or has_left_calls or _is_lost(rank, group, furthest[group.key]):
                keys.add(group.key)
        return keys


def _is_lost(rank: RankSnapshot, group: Membership, furthest: int) -> bool:
    """Whether the rank is a member that has crashed, or has gone without making collective `furthest`."""
    has_left = rank.left or group.left
    if not (has_left or rank.death) or rank.rank not in group.members:
        return False
    has_crashed = not has_left and rank.death is not None and rank.death.status != 0
    return has_crashed or group.issued < furthest


class Warnings:
    """Remembers what has been warned of, since every diagnosis finds the same warnings again."""

    def __init__(
        self,
        log: Callable[[int, str], None],
        has_stacks: Callable[[Collection[int]], bool],
        publish: Publish = publish_nothing,
    ) -> None:
        self._publish = publish
        self._log_on_rank = log
        self._has_stacks = has_stacks
        self._stalls: list[_Stall] = []
        self._logged: set[Hashable] = set()
        self._repeat_after: dict[Hashable, float] = {}
        """For each place at which a stall has recovered, how long another must last to be logged."""

    @property
    def has_open_stalls(self) -> bool:
        return bool(self._stalls)

    def has_ended_stall(self, job: JobSnapshot) -> bool:
        """Whether one of the open stalls has ended in this snapshot."""
        index = _SnapshotIndex(job)
        return any(stall.is_over(index) for stall in self._stalls)

    def warn(self, job: JobSnapshot, findings: Iterable[Finding], failed: Collection[str]) -> None:
        """Logs the new findings, and the stalls that have ended. `failed` has the groups with a verdict."""
        index = _SnapshotIndex(job)
        # Reversed, so that a call which is part of two stalls maps to the earlier one.
        stall_of = {call: stall for stall in reversed(self._stalls) for call in stall.calls}
        for finding in findings:
            if finding.stall:
                self._on_stall(index, finding, stall_of)
            elif self._log_once(index, finding.verdict.message, finding.topic, finding.waiting):
                self._publish(job, event_of(EventKind.WARNING, finding.verdict, job))
        self._log_recoveries(index, failed)

    def log_once(self, job: JobSnapshot, text: str) -> None:
        """Logs a warning about the job's set-up."""
        if self._log_once(_SnapshotIndex(job), text):
            self._publish(job, new_event(EventKind.WARNING, text, points_to=Area.SETUP))

    def _log_once(
        self, index: _SnapshotIndex, text: str, topic: Hashable = None, about: Collection[int] = ()
    ) -> bool:
        """Logs the first text on each topic, and returns whether this is it. It is `about` some ranks."""
        if (topic or text) in self._logged:
            return False
        self._logged.add(topic or text)
        # If no rank is left, their own monitor prints it. Another may have given up its standard error.
        self._log_on_rank(min(index.responsive_ranks or about, default=_NO_RANK), text)
        return True

    def _on_stall(self, index: _SnapshotIndex, finding: Finding, stall_of: dict[_CallId, _Stall]) -> None:
        """Warns of a stall, unless it shares a call with one that has been warned of, or only repeats one."""
        calls = index.stalled_calls(finding)
        stall = next((stall_of[call] for call in calls if call in stall_of), None)
        if stall is None:
            needs_stacks = finding.inspect
        elif finding.verdict.cause is Cause.DEADLOCK:
            # Keep the stacks fresh: the thread that could have broken the cycle may end, which proves it.
            needs_stacks = tuple(rank for rank in finding.inspect if rank in index.responsive_ranks)
        else:
            needs_stacks = ()
        if not self._has_stacks(needs_stacks) or not calls:
            return
        waited = max(call.waited for call in calls.values())
        if stall is None:
            stall = _Stall(finding, frozenset(), index.job.now - waited, index.place_of(finding))
            self._stalls.append(stall)
        repeat_after = self._repeat_after.get(stall.place)
        if not stall.event and waited >= (repeat_after or 0.0):
            text = finding.verdict.message if repeat_after is None else repeat_notice(finding, waited)
            stall.event = event_of(EventKind.WARNING, replace(finding.verdict, message=text), index.job)
            self._log(index, finding.waiting, stall.event)
        stall.calls = stall.calls.union(calls)
        stall_of.update(dict.fromkeys(calls, stall))

    def _log_recoveries(self, index: _SnapshotIndex, failed: Collection[str]) -> None:
        """Forgets the stalls that are over, and logs those that ended without a failure."""
        stalls, self._stalls = self._stalls, []
        for stall in stalls:
            if not stall.is_over(index):
                self._stalls.append(stall)
                continue
            has_failed_group = any(
                key in failed or key in index.interrupted_groups for key in stall.finding.groups
            )
            # An interrupted call fails a moment before its group shows why.
            if not has_failed_group and stall.calls.isdisjoint(index.failed_calls):
                self._on_recovery(index, stall)

    def _on_recovery(self, index: _SnapshotIndex, stall: _Stall) -> None:
        if stall.event:
            stalled_for = time.monotonic() - stall.began_at
            repeat_after = self._repeat_after[stall.place] = _REPEAT_FACTOR * stalled_for
            text = recovery_notice(stall.finding, stalled_for, repeat_after)
            self._log(index, (), followed_by(stall.event, EventKind.RECOVERY, text))

    def _log(self, index: _SnapshotIndex, preferred: Iterable[int], event: Event) -> None:
        """Publishes the event, and has the lowest responsive rank log it, one of `preferred` if possible."""
        self._publish(index.job, event)
        candidates = index.responsive_ranks.intersection(preferred) or index.responsive_ranks
        self._log_on_rank(min(candidates, default=_NO_RANK), event.message)
