"""Logs each warning once, through one rank for the whole job, and logs the end of each stall too."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from hangless.diagnosis._finding import Finding
from hangless.diagnosis._notices import recovery_notice
from hangless.record._snapshot import JobSnapshot, State
from hangless.record._verdict import Cause

_CallId = tuple[int, int]  # A rank, and the call's id on that rank.
# A warning that is addressed to this is printed by the monitor.
_NO_RANK = -1


@dataclass
class _Stall:
    """A stall that has been warned of, and has not ended yet."""

    finding: Finding
    calls: frozenset[_CallId]
    """The stall is over when none of these is pending."""
    began_at: float


class _SnapshotIndex:
    """Look-ups in one snapshot. A large job may have a finding for each host, so none may search it all."""

    def __init__(self, job: JobSnapshot) -> None:
        self.job = job

    @cached_property
    def _stalled_by_group(self) -> dict[str, dict[_CallId, float]]:
        stalled: dict[str, dict[_CallId, float]] = defaultdict(dict)
        for rank in self.job.ranks:
            for call in rank.operations:
                if call.waited > 0 and call.state is State.PENDING:
                    stalled[call.group][rank.rank, call.id] = call.waited
        return stalled

    def stalled_calls(self, finding: Finding) -> dict[_CallId, float]:
        """The calls that wait in the finding's groups, each with the seconds that it has waited."""
        return {
            call: waited for key in finding.groups for call, waited in self._stalled_by_group[key].items()
        }

    @cached_property
    def responsive_ranks(self) -> set[int]:
        """The ranks whose watchdogs can act on a message."""
        return {
            rank.rank
            for rank in self.job.ranks
            if not (rank.death or rank.left or rank.stopped or rank.gil_held or rank.silence)
        }

    @cached_property
    def interrupted_groups(self) -> set[str]:
        """The groups that some member has aborted, failed, or left with calls unfinished."""
        return {
            group.key
            for rank in self.job.ranks
            for group in rank.groups
            if group.abort or group.verdict or (group.left and group.completed < group.issued)
        }


class Warnings:
    """Remembers what has been warned of, since every diagnosis finds the same warnings again."""

    def __init__(
        self, log: Callable[[int, str], None], has_stacks: Callable[[Collection[int]], bool]
    ) -> None:
        self._log_on_rank = log
        self._has_stacks = has_stacks
        self._stalls: list[_Stall] = []
        self._logged: set[str] = set()

    @property
    def has_open_stalls(self) -> bool:
        return bool(self._stalls)

    def warn(self, job: JobSnapshot, findings: Iterable[Finding], failed: Collection[str]) -> None:
        """Logs the new findings, and the stalls that have ended. `failed` has the groups with a verdict."""
        index = _SnapshotIndex(job)
        # Reversed, so that a call which is part of two stalls maps to the earlier one.
        stall_of = {call: stall for stall in reversed(self._stalls) for call in stall.calls}
        for finding in findings:
            if finding.stall:
                self._on_stall(index, finding, stall_of)
            else:
                self._log_once(index, finding.verdict.message)
        self._log_recoveries(index, failed)

    def log_once(self, job: JobSnapshot, text: str) -> None:
        self._log_once(_SnapshotIndex(job), text)

    def _log_once(self, index: _SnapshotIndex, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            self._log(index, (), text)

    def _on_stall(self, index: _SnapshotIndex, finding: Finding, stall_of: dict[_CallId, _Stall]) -> None:
        """Warns of a stall, unless it shares a call with one that has been warned of."""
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
        if stall is None:
            stall = _Stall(finding, frozenset(), began_at=index.job.now - max(calls.values()))
            self._stalls.append(stall)
            self._log(index, finding.waiting, finding.verdict.message)
        stall.calls = stall.calls.union(calls)
        stall_of.update(dict.fromkeys(calls, stall))

    def _log_recoveries(self, index: _SnapshotIndex, failed: Collection[str]) -> None:
        """Forgets the stalls that are over, and logs those that ended without a failure."""
        stalls, self._stalls = self._stalls, []
        for stall in stalls:
            if not stall.calls.isdisjoint(index.stalled_calls(stall.finding)):
                self._stalls.append(stall)
            elif not any(key in failed or key in index.interrupted_groups for key in stall.finding.groups):
                self._log(index, (), recovery_notice(stall.finding, time.monotonic() - stall.began_at))

    def _log(self, index: _SnapshotIndex, preferred: Iterable[int], text: str) -> None:
        """Has the lowest responsive rank log the text, one of `preferred` if possible."""
        candidates = index.responsive_ranks.intersection(preferred) or index.responsive_ranks
        self._log_on_rank(min(candidates, default=_NO_RANK), text)
