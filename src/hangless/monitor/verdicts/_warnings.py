"""Warnings: each is logged once, by one rank for the whole job, and the end of a stall gets a line too."""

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

_Call = tuple[int, int]  # Rank and id.


@dataclass
class _Stall:
    finding: Finding
    calls: frozenset[_Call]
    """The stall is over when none of them is pending."""
    began_at: float


class _Index:
    """A large job may have a finding for each host, so none may search the whole snapshot."""

    def __init__(self, job: JobSnapshot) -> None:
        self.job = job

    @cached_property
    def _stalled(self) -> dict[str, dict[_Call, float]]:
        stalled: dict[str, dict[_Call, float]] = defaultdict(dict)
        for rank in self.job.ranks:
            for call in rank.operations:
                if call.waited > 0 and call.state is State.PENDING:
                    stalled[call.group][rank.rank, call.id] = call.waited
        return stalled

    def stalled_calls(self, finding: Finding) -> dict[_Call, float]:
        return {call: waited for key in finding.groups for call, waited in self._stalled[key].items()}

    @cached_property
    def answering(self) -> set[int]:
        ranks = self.job.ranks
        return {r.rank for r in ranks if not (r.death or r.left or r.stopped or r.gil_held or r.silence)}

    @cached_property
    def broken_off(self) -> set[str]:
        views = (view for rank in self.job.ranks for view in rank.groups)
        return {v.key for v in views if v.abort or v.verdict or (v.left and v.completed < v.issued)}


class Warnings:
    def __init__(
        self, log: Callable[[int, str], None], has_stacks: Callable[[Collection[int]], bool]
    ) -> None:
        self._log_on = log
        self._has_stacks = has_stacks
        self._stalls: list[_Stall] = []
        self._remarks: set[str] = set()

    @property
    def expects_news(self) -> bool:
        return bool(self._stalls)

    def warn(self, job: JobSnapshot, findings: Iterable[Finding], failed: Collection[str]) -> None:
        index = _Index(job)
        known = {call: stall for stall in reversed(self._stalls) for call in stall.calls}
        for finding in findings:
            if finding.stall:
                self._on_stall(index, finding, known)
            else:
                self._remark(index, finding.verdict.message)
        self._notice_recoveries(index, failed)

    def remark(self, job: JobSnapshot, text: str) -> None:
        self._remark(_Index(job), text)

    def _remark(self, index: _Index, text: str) -> None:
        if text not in self._remarks:
            self._remarks.add(text)
            self._log(index, (), text)

    def _on_stall(self, index: _Index, finding: Finding, known: dict[_Call, _Stall]) -> None:
        calls, inspect = index.stalled_calls(finding), finding.inspect
        stall = next((known[call] for call in calls if call in known), None)
        if stall:  # Only a cycle is worth a new look: the thread that could have broken it may end.
            is_cycle = finding.verdict.cause is Cause.DEADLOCK
            inspect = tuple(rank for rank in inspect if is_cycle and rank in index.answering)
        if not self._has_stacks(inspect) or not calls:
            return
        if stall is None:
            stall = _Stall(finding, frozenset(), index.job.now - max(calls.values()))
            self._stalls.append(stall)
            self._log(index, finding.waiting, finding.verdict.message)
        stall.calls = stall.calls.union(calls)
        known.update(dict.fromkeys(calls, stall))

    def _notice_recoveries(self, index: _Index, failed: Collection[str]) -> None:
        stalls, self._stalls = self._stalls, []
        for stall in stalls:
            if not stall.calls.isdisjoint(index.stalled_calls(stall.finding)):
                self._stalls.append(stall)
            elif not any(key in failed or key in index.broken_off for key in stall.finding.groups):
                self._log(index, (), recovery_notice(stall.finding, time.monotonic() - stall.began_at))

    def _log(self, index: _Index, preferred: Iterable[int], text: str) -> None:
        """The first rank that can."""
        self._log_on(min(index.answering.intersection(preferred) or index.answering or [-1]), text)
