"""Takes snapshots of a running job: through its monitor, or else from the ledgers on this host."""

from __future__ import annotations

import contextlib
import select
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from hangless.cli.status._jobs import RunningJob
from hangless.diagnosis._post_mortem import post_mortem
from hangless.diagnosis.model._silent_hosts import with_silent_ranks
from hangless.monitor import _protocol as protocol
from hangless.monitor.local._observer import Observer
from hangless.monitor.net._clocks import Offset, translate
from hangless.monitor.net._packing import unpack
from hangless.monitor.status._local import status_history
from hangless.monitor.status._server import HostStatus, StatusReply, StatusRequest, status_address
from hangless.record._layout import UnreadableError
from hangless.record._reader import open_ledger
from hangless.record._report import FILE_NAME, read_report
from hangless.record._snapshot import Departure, JobSnapshot, RankSnapshot, Silence
from hangless.record._verdict import Verdict
from hangless.system import _unix_socket as unix_socket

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
        if reply := self._ask_monitor(stacks):
            ranks = [rank for part in reply.parts for rank in self._unpack_ranks(part)]
            ranks.sort(key=lambda rank: rank.rank)
            job = JobSnapshot(self._job.world_size, reply.now, tuple(ranks))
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

    def _ask_monitor(self, stacks: bool) -> StatusReply | None:
        """Return the monitor's reply, or None if there is no monitor or it does not answer in time."""
        connection = unix_socket.connect(status_address(self._job.name))
        if connection is None:
            return None
        with connection, contextlib.suppress(EOFError):
            unix_socket.send(connection, StatusRequest(stacks))
            if _receive(
                connection, protocol.Ack, _ACK_TIMEOUT + _ACK_TIMEOUT_PER_RANK * self._job.world_size
            ):
                reply = _receive(connection, StatusReply, _REPLY_TIMEOUT)
                return reply if isinstance(reply, StatusReply) else None
        return None

    def _unpack_ranks(self, part: HostStatus) -> Iterator[RankSnapshot]:
        """One host's ranks on this host's clock, or placeholders if that host sent no readable snapshot."""
        ranks = None if part.packed is None else unpack(part.packed, self._job.world_size)
        if ranks is None:
            left = Departure(0.0, "exited") if part.has_finished else None
            silence = None if left else Silence(0.0, ever_heard=False)
            return (
                RankSnapshot(rank, part.host, has_ledger=False, left=left, silence=silence)
                for rank in part.ranks
            )
        middle = (part.offset.least + part.offset.most) / 2
        return (translate(rank, Offset(middle, middle)) if middle else rank for rank in ranks)


def _receive(connection: socket.socket, expected: type[protocol.Message], seconds: float) -> object:
    """Wait up to `seconds` for a message, and return it or None."""
    waiting = select.poll()
    waiting.register(connection, select.POLLIN)
    waiting.poll(seconds * 1000)
    received = unix_socket.receive(connection, expected)
    return received[0] if received else None
