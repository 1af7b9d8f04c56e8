"""The event for an attempt that has failed, from what this launcher knows of the culprits."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from hangless.cli.run._attempt import Attempt
from hangless.diagnosis._event import event_of
from hangless.diagnosis.model._root_cause import STOP_SIGNALS
from hangless.record._events import Event, EventKind
from hangless.record._layout import UnreadableError
from hangless.record._report import FILE_NAME, read_report
from hangless.record._snapshot import Departure, JobSnapshot, RankSnapshot
from hangless.record._verdict import Verdict


def event_of_verdict(verdict: Verdict, attempt: Attempt, host_of: Mapping[int, str]) -> Event:
    """`host_of` has the hosts that the launcher knows. Ledgers tell more, and a report most."""
    known = {rank: RankSnapshot(rank, host_of[rank]) for rank in verdict.culprits if rank in host_of}
    for job in [*attempt.snapshots().values()][-1:] + _reported(attempt, verdict):
        known |= {rank.rank: rank for rank in job.ranks if rank.host}
    return event_of(EventKind.VERDICT, verdict, JobSnapshot(len(known), time.monotonic(), (*known.values(),)))


def event_of_first_failure(attempt: Attempt, host: str) -> Event | None:
    """For a rank that has failed with no verdict. None if it was only told to stop."""
    number, ended = attempt.first_failure()
    death = ended.as_death()
    if death.signal in STOP_SIGNALS:
        return None
    failure = attempt.exception_of(number)
    left = Departure(ended.seen_at, "exited", failure=failure) if failure else None
    last = next(reversed(attempt.snapshots_of(number)), RankSnapshot(number, host))
    rank = replace(last, rank=number, left=left, death=death)
    verdict = attempt.verdict_without_group()
    return event_of(EventKind.VERDICT, verdict, JobSnapshot(1, time.monotonic(), (rank,)))


def _reported(attempt: Attempt, verdict: Verdict) -> list[JobSnapshot]:
    """The snapshot from which the verdict was drawn, if its report is on this host."""
    for folder in {arrival.report_folder for arrival in attempt.arrivals() if arrival.report_folder}:
        with contextlib.suppress(OSError, UnreadableError):
            report = read_report(Path(folder, FILE_NAME))
            if report.verdict == verdict:
                return [report.snapshot]
    return []
