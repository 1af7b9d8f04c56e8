"""The event for an attempt that has failed, from what this launcher knows of the culprits."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path

from hangless.cli.run._attempt import Attempt
from hangless.diagnosis._event import event_of
from hangless.record._events import Event, EventKind
from hangless.record._layout import UnreadableError
from hangless.record._report import FILE_NAME, read_report
from hangless.record._snapshot import Departure, JobSnapshot, RankSnapshot
from hangless.record._verdict import Verdict


def failure_event(verdict: Verdict, attempt: Attempt, host_of: Mapping[int, str]) -> Event:
    """`host_of` has the hosts that the launcher knows. Ledgers tell more, and a report most."""
    known = {rank: _as_launched(rank, host_of[rank], attempt) for rank in verdict.culprits if rank in host_of}
    for job in [*attempt.snapshots().values()][-1:] + _reported(attempt, verdict):
        known |= {rank.rank: rank for rank in job.ranks if rank.host}
    return event_of(EventKind.VERDICT, verdict, JobSnapshot(len(known), time.monotonic(), (*known.values(),)))


def _as_launched(rank: int, host: str, attempt: Attempt) -> RankSnapshot:
    """A rank that has no ledger here."""
    ended = attempt.exits.get(rank)
    if ended is None:
        return RankSnapshot(rank, host, has_ledger=False)
    failure = attempt.exception_of(rank)
    left = Departure(ended.seen_at, "exited", failure=failure) if failure else None
    return RankSnapshot(rank, host, has_ledger=False, left=left, death=ended.as_death())


def _reported(attempt: Attempt, verdict: Verdict) -> list[JobSnapshot]:
    """The snapshot from which the verdict was drawn, if its report is on this host."""
    for folder in {arrival.report_folder for arrival in attempt.arrivals() if arrival.report_folder}:
        with contextlib.suppress(OSError, UnreadableError):
            report = read_report(Path(folder, FILE_NAME))
            if report.verdict == verdict:
                return [report.snapshot]
    return []
