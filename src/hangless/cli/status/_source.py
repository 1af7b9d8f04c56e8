"""Takes snapshots of a running job: through its monitor, or else from the ledgers on this host."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from hangless.cli.status._jobs import RunningJob
from hangless.diagnosis._post_mortem import post_mortem
from hangless.diagnosis.model._silent_hosts import with_silent_ranks
from hangless.monitor import _protocol as protocol
from hangless.monitor.local._observer import Observer
from hangless.monitor.net._status_query import ask_monitor, snapshot_of
from hangless.monitor.status._local import status_history
from hangless.record._layout import UnreadableError
from hangless.record._reader import open_ledger
from hangless.record._report import FILE_NAME, read_report
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Verdict

# A monitor that does not acknowledge a request within this time is taken to be stuck, and the ledgers are
# read instead. The time grows with the job, as the coordinating monitor may be busy diagnosing all hosts.
_ACK_TIMEOUT = 2.0
_ACK_TIMEOUT_PER_RANK = 2.5e-4
# After the acknowledgement, the ledgers are read if no reply comes within this time. It is longer because the
# monitor may have to collect stacks and wait for other hosts.
_REPLY_TIMEOUT = 25.0
# How long the monitor of a failed job gets to write its report and exit. Then we diagnose the ledgers
# ourselves.
_REPORT_TIMEOUT = 2.0
# The time between two looks at the ledgers. A held GIL shows only in what the rank's watchdog does in
# between.
_GIL_CHECK_DELAY = 0.1


class SnapshotReading(NamedTuple):
    """One snapshot of a job, and where it came from."""

    job: JobSnapshot
    source: Literal["monitor", "ledgers"]
    clock_error: float
    """The most by which the clocks of two ranks may disagree, in seconds."""


class SnapshotSource:
    """Takes snapshots of one job. It keeps the ledgers open, so they can be read after the job has ended."""

    def __init__(self, job: RunningJob) -> None:
        self._job = job
        self._observer = Observer(protocol.JobInfo(job.name, job.world_size, job.folder, None))
        for paths in job.ledgers.values():
            for path in paths:
                with contextlib.suppress(OSError, UnreadableError):
                    ledger = open_ledger(path)
                    if ledger.identity.job == job.name:  # The descriptor may have been used again.
                        self._observer.add_ledger(ledger)
                        break
                    ledger.close()

    def close(self) -> None:
        self._observer.close()

    def read(self, *, stacks: bool) -> SnapshotReading:
        """Ask the monitor for a snapshot of all hosts. If it does not answer, read this host's ledgers."""
        self._observer.discover()
        size = self._job.world_size
        ack_timeout = _ACK_TIMEOUT + _ACK_TIMEOUT_PER_RANK * size
        reply = ask_monitor(
            self._job.name, stacks=stacks, ack_timeout=ack_timeout, reply_timeout=_REPLY_TIMEOUT
        )
        if reply:
            job = snapshot_of(reply, size, for_proofs=False)
            error = max(part.offset.most - part.offset.least for part in reply.parts)
            return SnapshotReading(with_silent_ranks(job), "monitor", error)
        self._observer.read_headers()
        time.sleep(_GIL_CHECK_DELAY)
        self._observer.read_headers()
        job = self._observer.snapshot(status_history(self._observer))
        return SnapshotReading(with_silent_ranks(job), "ledgers", 0.0)

    def is_over(self, reading: SnapshotReading) -> bool:
        """Whether every rank has left, died or is out of reach."""
        # The ledgers count too: a monitor that has just been started may not know all ranks of its host yet.
        ranks = (*reading.job.ranks, *self._observer.snapshot().ranks)
        return all(rank.left or rank.death or rank.silence for rank in ranks)

    def last_verdict(self) -> Verdict | None:
        """The verdict on a job that is over, from its report or else from its ledgers."""
        # A launcher may kill the ranks before they get the verdict. Then it is only in the monitor's report.
        if self._job.monitor and not self.ended_well():
            with contextlib.suppress(psutil.Error):
                psutil.Process(self._job.monitor).wait(_REPORT_TIMEOUT)
        if self._job.folder:
            with contextlib.suppress(OSError, UnreadableError):
                return read_report(Path(self._job.folder, FILE_NAME)).verdict
        return post_mortem(self._observer.snapshot_for_diagnosis(in_full=True))

    def ended_well(self) -> bool:
        return self._observer.ended_well()
