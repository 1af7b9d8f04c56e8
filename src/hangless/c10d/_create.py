"""Makes a group when torch asks for one."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from hangless import _native
from hangless._options import Options, Settings, overlay, resolve
from hangless.c10d._front import ProcessGroupHangless, check_timeout
from hangless.c10d._hosts import Registry, host_of
from hangless.compat import _world
from hangless.group._errors import ArgumentError
from hangless.group._job import Job


class _Guest(NamedTuple):
    """A job whose default group belongs to another backend. It lasts as long as that group."""

    world: weakref.ref[dist.ProcessGroup]
    job: Job
    registry: Registry


_guest: _Guest | None = None


def current_job() -> Job | None:
    world = dist.group.WORLD
    if isinstance(world, ProcessGroupHangless):
        return world._group.job
    return _guest.job if _guest and world is not None and _guest.world() is world else None


def _on_group_named(name: str, ranks: Sequence[int]) -> None:
    job = current_job()
    if job and not job.closed and job.rank not in ranks:
        job.pass_through(name, [int(rank) for rank in ranks])


@functools.cache
def _adapt_torch() -> object:
    _world.watch_group_names(_on_group_named)
    if _world.HAS_PYTHON_BACKENDS:
        return None
    return _world.route_all_gather_out(lambda group: isinstance(group, ProcessGroupHangless))


def _start_job(registry: Registry, rank: int, world_size: int, settings: Settings) -> Job:
    global _guest
    if _guest:
        _guest.job.close(_guest.job.departure("destroyed the default group"))
        _guest = None
    job = Job(*registry.job(), rank, world_size, settings)
    if job.storage_warning and registry.is_first_to("warn of the disk"):
        logging.getLogger("hangless").warning(f"hangless: {job.storage_warning}")
    return job


def _join(request: Any, settings: Settings) -> tuple[Job, Registry | None]:
    """The job that a new group belongs to, and the store unless its ranks are known to share a host."""
    global _guest
    world, job = dist.group.WORLD, current_job()
    if world is None:
        registry = Registry(request.store, request.group_rank, host_of(settings))
        return _start_job(registry, request.group_rank, request.group_size, settings), registry
    if job and job.forked:
        raise dist.DistBackendError("hangless: a forked child cannot create a group in its parent's job")
    if job and isinstance(world, ProcessGroupHangless):
        return job, None
    if job is None or _guest is None:
        registry = Registry(_world.default_store(), world.rank(), host_of(settings))
        job = _start_job(registry, world.rank(), world.size(), settings)
        job.ends_with_last_group = False
        _guest = _Guest(weakref.ref(world), job, registry)
    return job, _guest.registry


def create_process_group(request: Any, pg_options: Options | None) -> ProcessGroupHangless:
    world = dist.group.WORLD
    options = overlay(pg_options, world._group.options if isinstance(world, ProcessGroupHangless) else None)
    settings, timeout = resolve(options), check_timeout(request.timeout)
    if request.group_size > _native.MAX_RANKS:
        raise ArgumentError(
            f"hangless: a group can have up to {_native.MAX_RANKS} ranks, not {request.group_size}"
        )
    if not 0 <= request.group_rank < request.group_size:
        raise ArgumentError(
            f"hangless: rank {request.group_rank} is outside a world_size of {request.group_size}"
        )
    _adapt_torch()
    job, registry = _join(request, settings)
    members = (world is not None and request.global_ranks_in_group) or range(request.group_size)
    group = job.add_group(
        request.group_id, members, _world.description_of(request), timeout, options, settings
    )
    if registry and not job.peers.keys() >= set(members):
        with registry.watching_hosts(request.group_id) as check:
            group.form(check)
    else:
        group.form()
    return ProcessGroupHangless(group, request.store)
