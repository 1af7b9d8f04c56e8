"""Measures running jobs. Each figure stands for a whole job, however many ranks it has."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hangless.cli.status._jobs import RunningJob
from hangless.cli.status._report import JobStatus
from hangless.cli.status._source import SnapshotSource
from hangless.cli.status._status import examine
from hangless.cli.views._similar_ranks import Activity
from hangless.diagnosis.model._before_signal import last_call_at
from hangless.diagnosis.model._job_index import JobIndex
from hangless.record._snapshot import JobSnapshot

# Jobs are read side by side, since one whose monitor is stuck takes many seconds.
_MAX_JOBS_AT_ONCE = 8
NO_STRAGGLER = -1


class JobFigures(NamedTuple):
    """What was measured of one job. Times are in seconds, and None is a figure that is not known."""

    collectives: int | None
    quiet_for: float | None
    longest_wait: float
    grace_left: float
    straggler: int
    straggler_share: float


def measure_jobs(jobs: list[RunningJob]) -> tuple[dict[str, JobFigures], list[str]]:
    """Return the figures of the jobs that still run, by name, and what could not be read."""
    with ThreadPoolExecutor(_MAX_JOBS_AT_ONCE) as pool:
        results = list(pool.map(_measure, jobs))
    measured = {}
    problems = []
    for job, (figures, warnings) in zip(jobs, results, strict=True):
        if figures:
            measured[job.name] = figures
        problems += [f"job {job.name}: {warning}" for warning in warnings]
    return measured, problems


def _measure(job: RunningJob) -> tuple[JobFigures | None, list[str]]:
    try:
        with contextlib.closing(SnapshotSource(job)) as source:
            status, graph = examine(job, source, stacks=False)
        return _figures(job, status, graph.job) if status.running else None, status.warnings
    except Exception as error:  # Whatever is wrong with this job, the others must keep their metrics.
        return None, [f"it cannot be read ({error!r})"]


def _figures(job: RunningJob, status: JobStatus, index: JobIndex) -> JobFigures:
    # Always the same rank of this host, so that the count does not fall when another host is silent.
    counted = index.rank(min(job.ledgers, default=0))
    moved_at = last_call_at(JobSnapshot(index.world_size, index.now, tuple(index.ranks.values())))
    waits = (rank.seconds or 0.0 for rank in status.ranks if rank.state is Activity.WAITING)
    graces = (grace for rank in index.ranks.values() if not rank.death for grace in rank.graces)
    grace_ends = [grace.began_at + grace.seconds for grace in graces if grace.ended_at is None]
    slow = status.straggler
    return JobFigures(
        collectives=sum(max(0, group.completed) for group in counted.groups) if counted.has_ledger else None,
        quiet_for=max(0.0, index.now - moved_at) if moved_at else None,
        longest_wait=max(waits, default=0.0),
        grace_left=max([index.now, *grace_ends]) - index.now,
        straggler=slow.rank if slow else NO_STRAGGLER,
        straggler_share=slow.cost_seconds / slow.window_seconds if slow else 0.0,
    )
