"""The public functions that act on an existing group or rank."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from hangless._options import Options, check_seconds
from hangless.c10d._create import current_job
from hangless.c10d._process_group import front_of
from hangless.group._group import Group
from hangless.group.cuda._group import CudaGroup
from hangless.rank.process import _hooks
from hangless.record._folders import default_root


def get_options(group: dist.ProcessGroup | None = None) -> Options:
    """The settings in force for a group, by default the default one."""
    ours = front_of(group, "get_options")._group
    job = ours.job.settings  # These belong to the rank, and come from its first group.
    in_force = dataclasses.replace(
        ours.settings,
        timeout=ours.timeout or timedelta(seconds=1e12),
        heartbeat_timeout=job.heartbeat_timeout,
        buffer_size=job.buffer_size,
        unreachable_after=job.unreachable_after,
        ports=job.ports,
        dir=job.dir or str(default_root()),
        host_id=ours.job.ledger.identity.host,
    )
    return Options(**copy.deepcopy(vars(in_force)))


def abort(group: dist.ProcessGroup | None = None, reason: str = "") -> None:
    """Fails a group on all its ranks; with none given, every group of this rank. Any thread may call it."""
    everything = (ours for job in list(_hooks.jobs) for ours in job.open_groups())
    groups: list[Group] = [ours for ours in everything if not isinstance(ours, CudaGroup)]
    if group is not None:
        groups = [front_of(group, "abort")._group]
    for ours in groups:
        if ours.job.forked:
            raise ours.error()
        ours.abort(str(reason))
    for ours in groups:
        ours.await_verdict()


@contextlib.contextmanager
def grace(seconds: float | timedelta, reason: str = "") -> Iterator[None]:
    """While this rank is inside the block, whoever waits for it waits up to `seconds` longer."""
    length, job = check_seconds("the seconds of grace", seconds), current_job()
    with job.grace(length, str(reason)) if job else contextlib.nullcontext():
        yield
