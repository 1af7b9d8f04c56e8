"""Acts on the diagnosis: verdicts to the ranks and the report, warnings to one rank's log.

The monitor has one, or on several hosts the hub. A rank whose monitor is silent makes its own, which
can reach only that rank.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from hangless.diagnosis._diagnose import diagnose
from hangless.diagnosis._finding import Action, Finding
from hangless.diagnosis._text import clean
from hangless.diagnosis.model._job_index import is_blameless
from hangless.monitor._protocol import JobInfo
from hangless.monitor.net._messages import GroupFailure
from hangless.monitor.verdicts._suspicions import Suspicions
from hangless.monitor.verdicts._warnings import Warnings
from hangless.record._report import FILE_NAME, add_to_report
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Verdict

# Each verdict that is filed rewrites the report, and the same bug may strike every host of a large job.
# A report of more ranks than this takes long enough to be written after the ranks have been told.
_MOST_RANKS_FILED_AT_ONCE = 1024
_REPORT_LINE = "\n\n  Report: "


class VerdictSink(Protocol):
    """Hears the same again for as long as snapshots show that it holds."""

    def spread_deaths(self, job: JobSnapshot, dead: Sequence[int]) -> None: ...
    def deliver(self, job: JobSnapshot, rulings: Sequence[GroupFailure]) -> None: ...
    def log(self, rank: int, text: str) -> None: ...


class Diagnoser:
    def __init__(
        self,
        job: JobInfo,
        audience: VerdictSink,
        has_stacks: Callable[[Collection[int]], bool] = lambda ranks: True,
        host: str = "",
    ) -> None:
        """`has_stacks` starts to inspect those ranks, and says whether that is over.

        `host` is where the report lies, for a job in which that is not obvious.
        """
        self.decided: dict[str, Verdict] = {}
        self.may_be_late = False
        self.suspicions = Suspicions()
        self._folder = job.report_folder
        self._audience = audience
        self._has_stacks = has_stacks
        self._host = host
        self._warner = Warnings(audience.log, has_stacks)
        self._unfiled: list[tuple[JobSnapshot, Verdict]] = []
        self._warned_of_disk = False

    @property
    def expects_news(self) -> bool:
        return self._warner.expects_news or bool(self.suspicions.groups)

    def look(self, snapshot: Callable[[bool], JobSnapshot]) -> JobSnapshot:
        """For a job that can be read at once. `snapshot` is told whether to add the history."""
        if not self.diagnose(job := snapshot(False), in_full=False):
            self.diagnose(job := snapshot(True), in_full=True)
        self.catch_up()
        return job

    def diagnose(self, job: JobSnapshot, *, in_full: bool) -> bool:
        """Returns False if there is a suspicion or a new verdict. Both need a snapshot in full."""
        if dead := [rank.rank for rank in job.ranks if rank.death and not rank.left]:
            self._audience.spread_deaths(job, dead)
        self.suspicions.notice(job)
        if not in_full and self.suspicions.groups:
            return False
        findings = diagnose(job)
        if not in_full and any(self._is_new(f) and self._has_stacks(f.inspect) for f in findings):
            return False
        if in_full:
            self._decide(job, [f for f in findings if self._is_new(f) and self._has_stacks(f.inspect)])
            self.suspicions.drop(self.decided)
        if failures := [f for f in findings if f.action is Action.RAISE and not self._is_new(f)]:
            self._audience.deliver(job, self._rulings(job, failures))
        self._warner.warn(job, (f for f in findings if f.action is Action.WARN), self.decided)
        self.may_be_late = any(rank.graces for rank in job.ranks)
        return True

    def _is_new(self, finding: Finding) -> bool:
        return finding.action is Action.RAISE and not finding.groups <= self.decided.keys()

    def _decide(self, job: JobSnapshot, findings: Sequence[Finding]) -> None:
        ranks_filed = 0
        for finding in findings:
            verdict = finding.verdict
            if not finding.blameless and ranks_filed < _MOST_RANKS_FILED_AT_ONCE:
                verdict = self.write_report(job, verdict, later=len(job.ranks) > _MOST_RANKS_FILED_AT_ONCE)
                ranks_filed += len(job.ranks)
            for key in finding.groups:
                self.decided.setdefault(key, verdict)

    def _rulings(self, job: JobSnapshot, failures: Sequence[Finding]) -> list[GroupFailure]:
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
            rulings += [
                GroupFailure(*pair, finding.waiting, is_blameless(pair[0])) for pair in by_verdict.items()
            ]
        return rulings

    def write_report(self, job: JobSnapshot, verdict: Verdict, *, later: bool = False) -> Verdict:
        """Writes the report. Returns the verdict with a line that says where."""
        if self._folder is None or _REPORT_LINE in verdict.message:
            return verdict
        where = f"on {clean(self._host, 64)}; " if self._host else ""
        line = f"{_REPORT_LINE}{Path(self._folder, FILE_NAME)}   ({where}hangless explain shows it in full)"
        filed = replace(verdict, message=verdict.message + line)
        if later:
            self._unfiled.append((job, filed))
        return filed if later or self._write(job, filed) else verdict

    def catch_up(self) -> None:
        """Writes what was left until the ranks had been told."""
        while self._unfiled:
            self._write(*self._unfiled.pop(0))

    def _write(self, job: JobSnapshot, verdict: Verdict) -> bool:
        try:
            add_to_report(Path(self._folder or ""), verdict, job)
        except OSError as error:
            if not self._warned_of_disk:
                self._warned_of_disk = True
                self._warner.remark(job, f"the report could not be written: {error}")
            return False
        return True
