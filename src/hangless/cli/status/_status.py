"""`hangless status`: what the ranks of a running job are doing."""

from __future__ import annotations

import contextlib
import time

from hangless.cli import _terminal as terminal
from hangless.cli._terminal import CommandError, print_text
from hangless.cli.status._jobs import RunningJob, choose_job, launched_first, running_jobs
from hangless.cli.status._report import (
    JobStatus,
    Listing,
    list_job,
    open_verdict,
    rank_statuses,
    stack_branches,
)
from hangless.cli.status._source import SnapshotReading, SnapshotSource
from hangless.cli.status._straggler import find_straggler
from hangless.cli.status._text import clear_screen, print_listing, print_status
from hangless.cli.views._similar_ranks import rank_states
from hangless.cli.views._stack_tree import merge_stacks
from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._wait_graph import WaitGraph


def status(wanted: str | None, *, watch_interval: float | None, as_json: bool, stacks: bool) -> bool:
    """Print the status of the job that `wanted` names, or list the jobs. Return whether all is healthy.

    With a `watch_interval`, print it again and again until the job is over.
    """
    jobs = running_jobs()
    if wanted is None and not jobs:
        raise CommandError(
            "you have no hangless job running on this host; for one that failed, try 'explain'\n"
            "for a job that was started without hangless, try 'status --pid PID'"
        )
    if wanted is None and watch_interval is not None:
        jobs = launched_first(jobs)
    if wanted is None and len(jobs) > 1:
        if watch_interval is not None:
            raise CommandError(f"say which job to watch: {', '.join(job.name for job in jobs)}")
        listing = Listing([list_job(job) for job in jobs])
        if as_json:
            terminal.print_json(listing)
        else:
            print_listing(listing)
        return True
    job = jobs[0] if wanted is None else choose_job(jobs, wanted)
    with contextlib.closing(SnapshotSource(job)) as source:
        return _follow(job, source, watch_interval, as_json, stacks)


def _follow(
    job: RunningJob, source: SnapshotSource, watch_interval: float | None, as_json: bool, stacks: bool
) -> bool:
    """Print the job's status once, or until it ends. A warning is repeated only if the screen was cleared."""
    command = job.command  # Read once: it comes from a rank's process, which may end.
    warned: list[str] = []
    while True:
        status, graph = examine(job, source, stacks)
        redraws = watch_interval is not None and not as_json and clear_screen()
        for warning in status.warnings:
            if redraws or warning not in warned:
                terminal.print_notice(f"warning: {warning}")
        warned = status.warnings
        if as_json and watch_interval is None:
            terminal.print_json(status)
        elif as_json:
            terminal.print_json_line(status)
        else:
            if watch_interval is not None:
                print_text(time.strftime("%H:%M:%S" if redraws else "--- %H:%M:%S"))
            print_status(status, graph, command)
            if not status.running:
                _print_ending(status, graph.job)
        if watch_interval is None or not status.running:
            return status.healthy
        time.sleep(watch_interval)


def _print_ending(status: JobStatus, job: JobIndex) -> None:
    has_unseen_ranks = any(rank.silence for rank in job.ranks.values())
    print_text("\nThe job has ended on this host." if has_unseen_ranks else "\nThe job has ended.")
    if not status.healthy and not status.cause:
        where = " on each host" if has_unseen_ranks else ""
        print_text(f"Not all ranks ended cleanly. Try hangless explain{where}.")


def examine(job: RunningJob, source: SnapshotSource, stacks: bool) -> tuple[JobStatus, WaitGraph]:
    """Take one snapshot, and return the status and the graph of who waits for whom."""
    reading = source.read(stacks=stacks)
    indexed = JobIndex(reading.job)
    is_over = source.is_over(reading)
    graph = WaitGraph(indexed)
    verdict = source.last_verdict() if is_over else open_verdict(indexed)
    straggler, compared = find_straggler(indexed, reading.clock_error)
    status = JobStatus(
        job=job.name,
        world_size=job.world_size,
        role=job.role,
        running=not is_over,
        healthy=verdict is None and (not is_over or source.ended_well()),
        source=reading.source,
        cause=verdict.cause if verdict else None,
        culprits=verdict.culprits if verdict else (),
        message=verdict.message if verdict else None,
        ranks=rank_statuses(indexed, rank_states(graph)),
        straggler=straggler,
        calls_compared=compared,
        stacks=stack_branches(merge_stacks(reading.job)) if stacks else None,
        warnings=[] if is_over else _warnings(reading, stacks),
    )
    return status, graph


def _warnings(reading: SnapshotReading, stacks: bool) -> list[str]:
    """Say what is missing from this snapshot, and why."""
    ranks = reading.job.ranks
    silent = [rank.rank for rank in ranks if rank.silence]
    if reading.source == "ledgers":
        lacking = []
        if silent:
            lacking.append("other hosts")
        if stacks:
            lacking.append("stacks")
        without = f", without {' or '.join(lacking)}" if lacking else ""
        return [f"the monitor does not answer, so this is from the ledgers{without}"]
    warnings = [f"no answer from the host of {text.ranks(silent)}"] if silent else []
    without_stacks = [
        rank.rank for rank in ranks if not (rank.stacks or rank.left or rank.death or rank.silence)
    ]
    if stacks and without_stacks:
        warnings.append(
            f"no stack of {text.ranks(without_stacks)}; that of a stopped rank needs py-spy and ptrace"
        )
    return warnings
