"""Acts on the diagnosis: verdicts to the ranks and the report, warnings to one rank's log.

The monitor has one. A rank whose monitor is silent makes its own, which can reach only that rank.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from hangless.diagnosis._diagnose import diagnose
from hangless.diagnosis._finding import Action, Finding
from hangless.diagnosis._notices import recovery_notice
from hangless.monitor._observer import Observer
from hangless.monitor._protocol import Fail, Gone, Log, Message
from hangless.record._report import FILE_NAME, add_to_report
from hangless.record._snapshot import JobSnapshot, State
from hangless.record._verdict import Verdict

# Past calls, over all ranks, that are read to word a verdict and kept in its report.
_HISTORY = 8192
_REPORT_LINE = "\n\n  Report: "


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


class Judge:
    def __init__(
        self,
        observer: Observer,
        tell: Callable[[int, Message], bool],
        has_stacks: Callable[[Finding, bool], bool] = lambda finding, repeated: True,
        announce: Callable[[JobSnapshot, Finding], None] = lambda job, finding: None,
    ) -> None:
        """`has_stacks` starts whatever inspection a finding needs, and says whether it can be acted on."""
        self.decided: dict[str, Verdict] = {}
        self.may_excuse = False
        self._observer = observer
        self._tell = tell
        self._has_stacks = has_stacks
        self._announce = announce
        self._told: set[tuple[int, int | str]] = set()
        self._verdicts: set[Verdict] = set()
        self._stalls: list[_Warning] = []
        self._remarks: set[str] = set()
        self._warned_of_disk = False

    @property
    def expects_news(self) -> bool:
        return bool(self._stalls)

    def look(self) -> JobSnapshot:
        self._observer.discover()
        job = self._observer.snapshot()
        self._spread_deaths(job)
        findings = diagnose(job)
        if any(self._is_new(finding) and self._has_stacks(finding, False) for finding in findings):
            job = self.full_snapshot()
            findings = diagnose(job)
        for finding in findings:
            if finding.action is Action.RAISE:
                self._raise(job, finding)
            else:
                self._warn(job, finding)
        self._notice_recoveries(job)
        self.may_excuse = any(rank.graces for rank in job.ranks)
        return job

    def full_snapshot(self) -> JobSnapshot:
        return self._observer.snapshot(_HISTORY // max(1, len(self._observer.ranks)))

    def _is_new(self, finding: Finding) -> bool:
        return finding.action is Action.RAISE and not finding.groups <= self.decided.keys()

    def _tell_once(self, rank: int, subject: int | str, message: Message) -> None:
        if (rank, subject) not in self._told and self._tell(rank, message):
            self._told.add((rank, subject))

    def _spread_deaths(self, job: JobSnapshot) -> None:
        for dead in (rank.rank for rank in job.ranks if rank.death and not rank.left):
            for rank in job.ranks:
                if not rank.death and not rank.left:
                    self._tell_once(rank.rank, dead, Gone(dead))

    def _raise(self, job: JobSnapshot, finding: Finding) -> None:
        is_news = False
        if self._is_new(finding):
            if not self._has_stacks(finding, False):
                return
            if not finding.blameless:
                finding = replace(finding, verdict=self.file(job, finding.verdict))
                is_news = finding.verdict not in self._verdicts
                self._verdicts.add(finding.verdict)
            for key in finding.groups:
                self.decided.setdefault(key, finding.verdict)
        for rank in job.ranks:
            for group in rank.groups:
                if group.key in finding.groups and not group.left and not group.verdict:
                    self._tell_once(rank.rank, group.key, Fail(self.decided[group.key], (group.key,)))
        if is_news:
            self._announce(job, finding)

    def file(self, job: JobSnapshot, verdict: Verdict) -> Verdict:
        """Writes the report. Returns the verdict with a line that says where."""
        folder = self._observer.job.report_folder
        if folder is None or _REPORT_LINE in verdict.message:
            return verdict
        line = f"{_REPORT_LINE}{Path(folder, FILE_NAME)}   (hangless explain shows it in full)"
        filed = replace(verdict, message=verdict.message + line)
        try:
            add_to_report(Path(folder), filed, job)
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
        if not self._has_stacks(finding, known is not None) or not calls:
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
        able = [r.rank for r in job.ranks if not (r.death or r.left or r.stopped or r.gil_held)]
        self._tell(min([rank for rank in able if rank in preferred] or able or [-1]), Log(text))
