"""The public functions that act on an existing group or rank."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from hangless._options import MAX_SECONDS, Options, check_seconds
from hangless.c10d._process_group import our_process_group
from hangless.rank import _launcher
from hangless.rank._job import running_jobs
from hangless.record._folders import default_root
from hangless.record._open_files import grace_without_ledger
from hangless.record._snapshot import CUDA_PART


def get_options(group: dist.ProcessGroup | None = None) -> Options:
    """The settings in force for a group, by default the default one."""
    ours = our_process_group(group, "get_options")._group
    of_rank = ours.context.settings  # These belong to the rank, and come from its first group.
    in_force = dataclasses.replace(
        ours.settings,
        # To torch, zero means no limit, but `Options` refuses it.
        timeout=ours.timeout or timedelta(seconds=MAX_SECONDS),
        heartbeat_timeout=of_rank.heartbeat_timeout,
        buffer_size=of_rank.buffer_size,
        unreachable_after=of_rank.unreachable_after,
        idle_timeout=of_rank.idle_timeout,
        ports=of_rank.ports,
        snapshot_every=of_rank.snapshot_every,
        snapshot_dir=of_rank.snapshot_dir,
        dir=of_rank.dir or str(default_root()),
        host_id=ours.context.ledger.identity.host,
    )
    return Options(**copy.deepcopy(vars(in_force)))


def abort(group: dist.ProcessGroup | None = None, reason: str = "") -> None:
    """Fails a group on all its ranks; with none given, every group of this rank. Any thread may call it."""
    if group is None:
        # The CPU half stands for its group, and the verdict on it fails the CUDA half too.
        halves = [half for job in running_jobs() for half in job.registry.open_groups()]
        groups = [half for half in halves if not half.membership.key.endswith(CUDA_PART)]
    else:
        groups = [our_process_group(group, "abort")._group.supervised]
    for ours in groups:
        if ours.context.forked:
            raise ours.error()
        ours.abort(str(reason))
    # All are aborted before any is awaited, so that a slow verdict holds up no other group's peers.
    for ours in groups:
        ours.await_verdict()


@contextlib.contextmanager
def grace(seconds: float | timedelta, reason: str = "") -> Iterator[None]:
    """While this rank is inside the block, whoever waits for it waits up to `seconds` longer."""
    length = check_seconds("the seconds of grace", seconds)
    with contextlib.ExitStack() as sections:
        sections.enter_context(_launcher.grace(length))
        jobs = running_jobs()
        for job in jobs:
            sections.enter_context(job.grace(length, str(reason)))
        if all(job.context.info.role for job in jobs):
            sections.enter_context(grace_without_ledger(length))
        yield
