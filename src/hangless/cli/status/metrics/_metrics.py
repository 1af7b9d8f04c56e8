"""Gathers the metrics of this user on this host, and prints them."""

from __future__ import annotations

import time
from importlib.util import find_spec

import psutil

from hangless.cli._terminal import CommandError, print_bytes, print_notice
from hangless.cli.status._jobs import NoSuchJobError, RunningJob, choose_job, running_jobs
from hangless.cli.status.metrics._recent import event_roots, read_recent_events
from hangless.cli.status.metrics._running import measure_jobs


def print_metrics(wanted: str | None) -> None:
    """Print the metrics of the job that `wanted` names, or of all jobs, and those of the recent events."""
    if find_spec("prometheus_client") is None:
        raise CommandError("--prometheus needs prometheus_client: pip install 'hangless[prometheus]'")
    from hangless.cli.status.metrics._families import Metrics

    running = running_jobs()
    if wanted is None:
        jobs = running
        to_measure = [job for job in jobs if _is_measured_here(job)]
    else:
        jobs = to_measure = _chosen(running, wanted)
    figures, job_problems = measure_jobs(to_measure)
    # After the jobs, so that one which has failed meanwhile shows by its verdict.
    now = time.time()
    events, file_problems = read_recent_events(event_roots(running), now)
    problems = job_problems + file_problems
    for problem in problems:
        print_notice(f"warning: {problem}")
    metrics = Metrics(psutil.Process().username(), now, jobs, figures, events, len(problems))
    print_bytes(metrics.as_text())


def _is_measured_here(job: RunningJob) -> bool:
    """Whether this is the one host that measures the job.

    Measuring reads all of the job's hosts. If each did that, the cost would grow with their number squared.
    """
    return not job.spans_hosts or job.first_rank in job.ledgers


def _chosen(jobs: list[RunningJob], wanted: str) -> list[RunningJob]:
    """The job that `wanted` names, if it runs. Its end is no error, or its verdict would reach no scrape."""
    try:
        return [choose_job(jobs, wanted)]
    except NoSuchJobError:
        print_notice(f"warning: no running job has the name or pid {wanted!r}")
        return []
