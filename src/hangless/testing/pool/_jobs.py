"""A rank's hangless jobs, as its control thread reads and fails them for the pool."""

from __future__ import annotations

import contextlib
import os
import threading

from msgspec.structs import replace

from hangless.rank._job import Job, running_jobs
from hangless.rank.process._stacks import take_stacks
from hangless.record._reader import LedgerReader
from hangless.record._snapshot import RankSnapshot
from hangless.testing._messages import FailGroups, JobState


def job_states(*, only_if_waiting: bool) -> list[JobState]:
    """This rank's snapshot in each of its jobs, with its threads.

    With `only_if_waiting`, the threads are listed only if one is blocked in a call.
    """
    jobs = running_jobs()

    def is_idle(thread: threading.Thread) -> bool:
        return any(test(thread) for job in jobs for test in job.idle_tests)

    stacks = None
    if jobs and (not only_if_waiting or any(call.waiters for job in jobs for call in _read(job).operations)):
        # Before the snapshots, so that a call which a thread makes meanwhile shows as a later change.
        stacks = take_stacks(jobs[0].context.ledger.identity.libraries, is_idle)
    return [
        JobState(job.context.info.name, job.context.info.world_size, replace(_read(job), stacks=stacks))
        for job in jobs
    ]


def _read(job: Job) -> RankSnapshot:
    with contextlib.closing(LedgerReader(os.dup(job.context.ledger.fd))) as ledger:
        return ledger.snapshot()


def fail_groups(command: FailGroups) -> None:
    for job in running_jobs():
        if job.context.info.name == command.job:
            for group in job.registry.open_groups():
                if group.membership.key in command.keys:
                    group.fail(command.verdict)
