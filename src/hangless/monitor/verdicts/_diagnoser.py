"""Runs the diagnosis and acts on it: verdicts go to the ranks and the report, warnings to one rank's log.

On one host the monitor has the diagnoser, and on several the coordinator. A rank whose monitor is silent
uses one of its own, which can reach only that rank.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from hangless.diagnosis._diagnose import diagnose
from hangless.diagnosis._finding import Action, Finding
from hangless.diagnosis._linked_text import with_home_jobs
from hangless.diagnosis._text import clean
from hangless.diagnosis.model._job_index import is_blameless
from hangless.monitor._protocol import JobInfo
from hangless.monitor.net._messages import GroupFailure
from hangless.monitor.verdicts._linked_jobs import LinkedJobs
from hangless.monitor.verdicts._proof import is_proof
from hangless.monitor.verdicts._sample_requests import SampleRequests
from hangless.monitor.verdicts._suspicions import Suspicions
from hangless.monitor.verdicts._trace_wait import TraceWait
from hangless.monitor.verdicts._verdict_events import Publish, VerdictEvents, publish_nothing
from hangless.monitor.verdicts._warnings import Warnings
from hangless.record._report import FILE_NAME, add_to_report
from hangless.record._run_folder import has_last_verdict
from hangless.record._snapshot import CUDA_PART, JobSnapshot, RankSnapshot
from hangless.record._verdict import REPORT_LINE, Verdict
from hangless.telemetry._under_way import under_way

# Each verdict rewrites the report, and the same bug may strike every host of a large job. So one
# diagnosis stops adding verdicts once it has written this many ranks' snapshots. A report with more
# ranks than this is slow enough to be written only after the ranks have been told.
_MAX_RANKS_WRITTEN_AT_ONCE = 1024
# The longest path that Linux takes.
_MAX_PATH = 4096


class VerdictSink(Protocol):
    """Carries a diagnoser's results to the ranks.

    It is given the same deaths and failures again for as long as snapshots show them.
    """

    def notify_deaths(self, job: JobSnapshot, dead: Sequence[int]) -> None:
        """Tells the living ranks that these have died."""

    def deliver(self, job: JobSnapshot, failures: Sequence[GroupFailure]) -> None:
        """Tells the members of the failed groups their verdicts."""

    def request_traces(self, ranks: Sequence[int]) -> None:
        """Has these ranks write their traces."""

    def log(self, rank: int, text: str) -> None:
        """Has this rank log a warning."""


def _awaits_gpu_verdict(rank: RankSnapshot, decided: Collection[str]) -> bool:
    """Whether a fault of the rank's GPU may yet fail one of its groups."""
    if not rank.gpu_faults:
        return False
    if rank.gpu_faults[-1].is_sticky:
        keys = [view.key for view in rank.groups if view.key.endswith(CUDA_PART)]
    else:
        keys = [key for fault in rank.gpu_faults for key in fault.groups]
    return any(key not in decided for key in keys)


class Diagnoser:
    """Diagnoses one snapshot after another, and remembers which groups have failed.

    Most snapshots have no past calls, which keeps them cheap. A new verdict is only made from a snapshot
    in full, which has the history that its wording and its report need.
    """

    def __init__(
        self,
        job: JobInfo,
        sink: VerdictSink,
        has_stacks: Callable[[Collection[int]], bool] = lambda ranks: True,
        host: str = "",
        publish: Publish = publish_nothing,
    ) -> None:
        """`has_stacks` begins to collect those ranks' stacks, and returns whether that is over.

        `host` names this host in verdicts, so that users of a job on several hosts can find the report.
        """
        self.decided: dict[str, Verdict] = {}
        """The verdict of each group that has failed, by the group's key."""
        self.may_be_late = False
        """A verdict may rightly come after a call's timeout, because of `grace` or of another job."""
        self.is_deciding = False
        """The last diagnosis has found a verdict that still waits for stacks."""
        self.stop_verdict: Verdict | None = None
        """The verdict on a job that is being stopped. The calls that the stop cuts short raise it."""
        self.suspicions = Suspicions()
        self.report_folder = job.report_folder
        self._ledger_folder = job.ledger_folder
        self._sink = sink
        self._has_stacks = has_stacks
        self._host = host
        self._trace_wait = TraceWait(sink.request_traces)
        self._sample_requests = SampleRequests(sink.request_traces)
        self._is_launched = not job.role
        self._warnings = Warnings(sink.log, has_stacks, publish)
        self._verdict_events = VerdictEvents(job, publish)
        self._linked_jobs = LinkedJobs(job.title)
        self._deferred_reports: list[tuple[JobSnapshot, Verdict]] = []
        self._has_warned_of_disk = False
        self._has_gpu_fault = False
        """A rank's GPU has failed. A call that needs it is then lost before it has waited at all."""

    @property
    def needs_polling(self) -> bool:
        """Whether to diagnose again even without news, because a stall, suspicion or verdict is open."""
        return (
            self._warnings.has_open_stalls
            or bool(self.suspicions.groups)
            or self._trace_wait.is_waiting
            or self._linked_jobs.is_following
            or self._has_gpu_fault
        )

    def diagnose_now(self, take_snapshot: Callable[[bool], JobSnapshot]) -> JobSnapshot:
        """Makes a whole diagnosis of a job that can be read at once, and returns the snapshot that it used.

        `take_snapshot` is told whether the snapshot must be in full.
        """
        job = take_snapshot(False)
        if not self.diagnose(job, in_full=False):
            job = take_snapshot(True)
            self.diagnose(job, in_full=True)
        self.write_deferred_reports()
        return job

    def diagnose(self, job: JobSnapshot, *, in_full: bool) -> bool:
        """Diagnoses one snapshot, and passes the results to the sink.

        Returns False if it needs a snapshot in full: for a suspicion, a stall's end or a new verdict.
        """
        if dead := [rank.rank for rank in job.ranks if rank.death and not rank.left]:
            self._sink.notify_deaths(job, dead)
        self._has_gpu_fault = any(_awaits_gpu_verdict(rank, self.decided) for rank in job.ranks)
        self._sample_requests.update(job)
        self.suspicions.update(job)
        # A stall that has ended is no recovery if a send or receive failed. Only past calls show that.
        if not in_full and (self.suspicions.groups or self._warnings.has_ended_stall(job)):
            return False
        findings = self._linked_jobs.follow(job, diagnose(job))
        if in_full:
            self._decide(job, [each for each in findings if self._is_ready_to_decide(job, each)])
            self.suspicions.expire(self.decided)
        elif any(self._is_ready_to_decide(job, each) for each in findings):
            return False
        self.is_deciding = any(map(self._is_new, findings))
        if decided := [each for each in findings if each.action is Action.RAISE and not self._is_new(each)]:
            self._sink.deliver(job, self._group_failures(job, decided))
        self._warnings.warn(job, (each for each in findings if each.action is Action.WARN), self.decided)
        self.may_be_late = self._linked_jobs.holds_verdict or any(rank.graces for rank in job.ranks)
        return True

    def warn_of_finished_calls(self, job: JobSnapshot) -> None:
        """Logs what is still to be said of the last calls of a job that has ended."""
        findings = (each for each in diagnose(job) if each.action is Action.WARN and not each.stall)
        self._warnings.warn(job, findings, self.decided)

    def _is_new(self, finding: Finding) -> bool:
        """Whether the finding fails a group that has no verdict yet."""
        return finding.action is Action.RAISE and not finding.groups <= self.decided.keys()

    def _is_ready_to_decide(self, job: JobSnapshot, finding: Finding) -> bool:
        """Whether the finding is new and has the stacks that it needs. It begins to collect them if not."""
        if not self._is_new(finding):
            return False
        # Traces first: a watchdog that is sampling its stacks takes no other message.
        has_traces = self._trace_wait.is_over(job, finding)
        return self._has_stacks(finding.inspect) and has_traces

    def _decide(self, job: JobSnapshot, findings: Sequence[Finding]) -> None:
        """Makes the findings' verdicts final, and writes them to the report."""
        ranks_written = 0
        for finding in findings:
            verdict = (finding.blameless and self.stop_verdict) or finding.verdict
            if not finding.blameless and ranks_written < _MAX_RANKS_WRITTEN_AT_ONCE:
                is_large = len(job.ranks) > _MAX_RANKS_WRITTEN_AT_ONCE
                verdict = self.write_report(job, verdict, finding.groups, defer=is_large)
                ranks_written += len(job.ranks)
            for key in finding.groups:
                self.decided.setdefault(key, verdict)

    def _group_failures(self, job: JobSnapshot, findings: Sequence[Finding]) -> list[GroupFailure]:
        """What the ranks must be told of these findings. Each group keeps the verdict that it got first."""
        completed = {key: -1 for finding in findings for key in finding.groups}
        watched = set()
        for rank in job.ranks:
            for group in rank.groups:
                if group.key in completed and group.completed > completed[group.key]:
                    completed[group.key] = group.completed
                if group.watched:
                    watched.add(group.key)
        failures = []
        for finding in findings:
            by_verdict: dict[Verdict, dict[str, int]] = {}
            for key in finding.groups:
                by_verdict.setdefault(self.decided[key], {})[key] = completed[key]
            for verdict, groups in by_verdict.items():
                blameless = is_blameless(verdict)
                is_watched = not blameless and not watched.isdisjoint(groups)
                # A program may well outlive a side group, as a trainer does when its server restarts.
                ends_job = is_watched and self._is_launched and is_proof(job, verdict, groups)
                failures.append(
                    GroupFailure(verdict, groups, finding.waiting, blameless, is_watched, ends_job)
                )
        return failures

    def write_report(
        self, job: JobSnapshot, verdict: Verdict, groups: Collection[str] = (), *, defer: bool = False
    ) -> Verdict:
        """Adds a verdict to the report and publishes it. Returns it with a line that names the report.

        It gets no such line if it has one already, or if the report is closed or cannot be written.
        `groups` has the keys of the groups that it fails.
        """
        verdict = with_home_jobs(verdict, job.ranks)
        if REPORT_LINE in verdict.message or has_last_verdict():
            return verdict
        # From before the report, since a launcher that finds that may go on to end the job at once.
        with under_way(self._ledger_folder):
            verdict = self._add_to_report(job, verdict, defer)
            self._verdict_events.publish_once(job, verdict, groups)
        return verdict

    def _add_to_report(self, job: JobSnapshot, verdict: Verdict, defer: bool) -> Verdict:
        if self.report_folder is None:
            return verdict
        where = f"on {clean(self._host, 64)}; " if self._host else ""
        path = clean(str(Path(self.report_folder, FILE_NAME)), _MAX_PATH)
        line = f"{REPORT_LINE}{path}   ({where}hangless explain shows it in full)"
        with_line = replace(verdict, message=verdict.message + line)
        if defer:
            self._deferred_reports.append((job, with_line))
            return with_line
        return with_line if self._try_to_write(job, with_line) else verdict

    def write_deferred_reports(self) -> None:
        """Writes the reports that were left until the ranks had been told."""
        while self._deferred_reports:
            self._try_to_write(*self._deferred_reports.pop(0))

    def _try_to_write(self, job: JobSnapshot, verdict: Verdict) -> bool:
        try:
            add_to_report(Path(self.report_folder or ""), verdict, job)
        except OSError as error:
            if not self._has_warned_of_disk:
                self._has_warned_of_disk = True
                self._warnings.log_once(
                    job,
                    f"the report could not be written: {clean(str(error))}. "
                    "Set HANGLESS_DIR to a folder with room that this user can write to.",
                )
            return False
        return True
