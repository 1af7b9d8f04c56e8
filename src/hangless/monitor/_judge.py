"""Acts on the diagnosis: verdicts to the ranks and the report, warnings to one rank's log.

The monitor has one, or on several hosts the hub. A rank whose monitor is silent makes its own, which
can reach only that rank.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from hangless.diagnosis._diagnose import diagnose
from hangless.diagnosis._finding import Action, Finding
from hangless.diagnosis._job import is_blameless
from hangless.diagnosis._notices import recovery_notice
from hangless.diagnosis._text import clean
from hangless.monitor._protocol import JobInfo
from hangless.record._report import FILE_NAME, add_to_report
from hangless.record._snapshot import JobSnapshot, State
from hangless.record._verdict import Cause, Verdict

# Past calls, over all ranks, that are read to word a verdict and kept in its report.
HISTORY = 8192
_REPORT_LINE = "\n\n  Report: "


class Ruling(Struct, frozen=True, array_like=True):
    verdict: Verdict
    completed: dict[str, int]
    """The groups that fail, each with the last collective that any member has finished."""
    waiting: tuple[int, ...]
    blameless: bool


class Audience(Protocol):
    """Hears the same again for as long as snapshots show that it holds."""

    def spread_deaths(self, job: JobSnapshot, dead: Sequence[int]) -> None: ...
    def deliver(self, job: JobSnapshot, rulings: Sequence[Ruling]) -> None: ...
    def log(self, rank: int, text: str) -> None: ...


@dataclass
class _Warning:
    finding: Finding
    calls: frozenset[tuple[int, int]]
    """Rank and id of the stalled calls. The stall is over when none of them is pending."""
    began_at: float


def _stalled_calls(job: JobSnapshot, finding: Finding) -> dict[tuple[int, int], float]:
    return {
        (rank.rank, call.id): call.waited
        for rank in job.ranks
        for call in rank.operations
        if call.state is State.PENDING and call.waited > 0 and call.group in finding.groups
    }


def _worth_another_look(job: JobSnapshot, finding: Finding) -> set[int]:
    """Only the ranks in a cycle are: the thread that could have broken it may end."""
    if finding.verdict.cause is not Cause.DEADLOCK:
        return set()
    return {rank.rank for rank in job.ranks if not rank.stopped and not rank.gil_held} & {*finding.inspect}


class Judge:
    def __init__(
        self,
        job: JobInfo,
        audience: Audience,
        has_stacks: Callable[[Collection[int]], bool] = lambda ranks: True,
        host: str = "",
    ) -> None:
        """`has_stacks` starts to inspect those ranks, and says whether that is over.

        `host` is where the report lies, for a job in which that is not obvious.
        """
        self.decided: dict[str, Verdict] = {}
        self.may_excuse = False
        self._folder = job.report_folder
        self._audience = audience
        self._has_stacks = has_stacks
        self._host = host
        self._stalls: list[_Warning] = []
        self._remarks: set[str] = set()
        self._warned_of_disk = False

    @property
    def expects_news(self) -> bool:
        return bool(self._stalls)

    def look(self, snapshot: Callable[[bool], JobSnapshot]) -> JobSnapshot:
        """For a job that can be read at once. `snapshot` is told whether to add the history."""
        if not self.weigh(job := snapshot(False), in_full=False):
            self.weigh(job := snapshot(True), in_full=True)
        return job

    def weigh(self, job: JobSnapshot, *, in_full: bool) -> bool:
        """Returns False if there is a new verdict, which is worded only from a snapshot in full."""
        if dead := [rank.rank for rank in job.ranks if rank.death and not rank.left]:
            self._audience.spread_deaths(job, dead)
        findings = diagnose(job)
        if not in_full and any(self._is_new(f) and self._has_stacks(f.inspect) for f in findings):
            return False
        failures = [f for f in findings if f.action is Action.RAISE and self._decide(job, f, in_full)]
        if failures:
            self._audience.deliver(job, self._rulings(job, failures))
        for finding in findings:
            if finding.action is Action.WARN:
                self._warn(job, finding)
        self._notice_recoveries(job)
        self.may_excuse = any(rank.graces for rank in job.ranks)
        return True

    def _is_new(self, finding: Finding) -> bool:
        return finding.action is Action.RAISE and not finding.groups <= self.decided.keys()

    def _decide(self, job: JobSnapshot, finding: Finding, in_full: bool) -> bool:
        """Returns whether all of the finding's groups have a verdict."""
        if self._is_new(finding):
            if not in_full or not self._has_stacks(finding.inspect):
                return False
            verdict = finding.verdict if finding.blameless else self.file(job, finding.verdict)
            for key in finding.groups:
                self.decided.setdefault(key, verdict)
        return True

    def _rulings(self, job: JobSnapshot, failures: Sequence[Finding]) -> list[Ruling]:
        completed = {key: -1 for finding in failures for key in finding.groups}
        for rank in job.ranks:
            for view in rank.groups:
                if view.completed > completed.get(view.key, view.completed):
                    completed[view.key] = view.completed
        rulings = []
        for finding in failures:
            by_verdict: dict[Verdict, dict[str, int]] = {}
            for key in finding.groups:
                by_verdict.setdefault(self.decided[key], {})[key] = completed[key]
            rulings += [Ruling(*pair, finding.waiting, is_blameless(pair[0])) for pair in by_verdict.items()]
        return rulings

    def file(self, job: JobSnapshot, verdict: Verdict) -> Verdict:
        """Writes the report. Returns the verdict with a line that says where."""
        if self._folder is None or _REPORT_LINE in verdict.message:
            return verdict
        where = f"on {clean(self._host, 64)}; " if self._host else ""
        line = f"{_REPORT_LINE}{Path(self._folder, FILE_NAME)}   ({where}hangless explain shows it in full)"
        filed = replace(verdict, message=verdict.message + line)
        try:
            add_to_report(Path(self._folder), filed, job)
        except OSError as error:
            if not self._warned_of_disk:
                self._warned_of_disk = True
                self._log(job, (), f"the report could not be written: {error}")
            return verdict
        return filed

    def _warn(self, job: JobSnapshot, finding: Finding) -> None:
        if not finding.stall:
            if finding.verdict.message not in self._remarks:
                self._remarks.add(finding.verdict.message)
                self._log(job, (), finding.verdict.message)
            return
        calls = _stalled_calls(job, finding)
        known = next((stall for stall in self._stalls if not stall.calls.isdisjoint(calls)), None)
        if not self._has_stacks(_worth_another_look(job, finding) if known else finding.inspect) or not calls:
            return
        if known is None:
            self._stalls.append(_Warning(finding, frozenset(calls), job.now - max(calls.values())))
            self._log(job, finding.waiting, finding.verdict.message)
        else:
            known.calls = known.calls.union(calls)

    def _notice_recoveries(self, job: JobSnapshot) -> None:
        for stall in list(self._stalls):
            if stall.calls.isdisjoint(_stalled_calls(job, stall.finding)):
                self._stalls.remove(stall)
                if stall.finding.groups.isdisjoint(self.decided) and self._went_on(job, stall):
                    self._log(job, (), recovery_notice(stall.finding, time.monotonic() - stall.began_at))

    @staticmethod
    def _went_on(job: JobSnapshot, stall: _Warning) -> bool:
        groups = (group for rank in job.ranks for group in rank.groups if group.key in stall.finding.groups)
        return not any(g.abort or g.verdict or (g.left and g.completed < g.issued) for g in groups)

    def _log(self, job: JobSnapshot, preferred: tuple[int, ...], text: str) -> None:
        """One rank logs for the whole job: the first that can."""
        able = [r.rank for r in job.ranks if not (r.death or r.left or r.stopped or r.gil_held or r.silence)]
        self._audience.log(min(set(preferred).intersection(able) or able or [-1]), text)
