"""Finds out whether a job is hung, when `hangless run` gets a signal and before it passes that on."""

from __future__ import annotations

import contextlib

from hangless.cli.run._attempt import Attempt
from hangless.cli.status._jobs import RunningJob
from hangless.cli.status._source import SnapshotSource
from hangless.diagnosis._post_mortem import hang_verdict, quiet_for
from hangless.diagnosis.rules._stalls import MIN_WAIT_AT_END
from hangless.monitor._protocol import JobInfo
from hangless.monitor.verdicts._diagnoser import Diagnoser
from hangless.monitor.verdicts._notifier import Notifier
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Verdict
from hangless.system._background import run_for

# After this, the signal is passed on without a verdict. A monitor that answers needs half a second.
_TIMEOUT = 5.0


def diagnose_hang(attempt: Attempt) -> Verdict | None:
    """Return the verdict on the attempt's latest job if that is hung, and write its report."""
    arrivals = attempt.arrivals()
    snapshots = attempt.snapshots()
    if not arrivals:
        return None
    last = arrivals[-1]
    # Without ledgers on disk the size is unknown. The ranks of this host are then taken for all.
    world_size = snapshots[last.job].world_size if last.job in snapshots else max(attempt.pids) + 1
    info = JobInfo(last.job, world_size, last.ledger_folder, last.report_folder)
    job = run_for(_TIMEOUT, lambda _: _read_if_hung(info)).result
    verdict = hang_verdict(job) if job else None
    if job is None or verdict is None:
        return None
    return Diagnoser(info, Notifier(lambda rank, message: True)).write_report(job, verdict)


def _read_if_hung(info: JobInfo) -> JobSnapshot | None:
    """A snapshot of all hosts, with stacks. None for a job that is moving, whose signal must not wait."""
    running = RunningJob(info.name, info.world_size, "", info.ledger_folder)
    with contextlib.closing(SnapshotSource(running)) as source:
        job = source.read(stacks=False).job
        if hang_verdict(job) is None and quiet_for(job) < MIN_WAIT_AT_END:
            return None
        return source.read(stacks=True).job
