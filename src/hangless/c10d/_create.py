"""Makes a group when torch asks for one, and starts this rank's part in the job with the first."""

from __future__ import annotations

import functools
import logging
import os
import secrets
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from hangless import c10d
from hangless._options import RANK_OPTIONS, Options, Settings, overlay, resolve
from hangless.c10d._other_jobs import is_side_group, parent_of_checkpoint_helper, side_group_title, stock_home
from hangless.c10d._process_group import (
    ProcessGroupHangless,
    as_options,
    check_timeout,
    is_copied_from_nccl,
    new_process_group,
)
from hangless.c10d._takeover import TakeoverRequest
from hangless.compat import _differentiable, _world
from hangless.group._config import GroupConfig
from hangless.group._factory import GroupFactory
from hangless.group.rendezvous._hosts import host_of
from hangless.group.rendezvous._store import RendezvousStore, SupersededError
from hangless.rank._errors import ArgumentError
from hangless.rank._job import Job, JobMember, job_title, running_jobs
from hangless.record._folders import new_job_name


class _GuestJob(NamedTuple):
    """A job whose default group belongs to another backend. It lasts as long as that group."""

    world: weakref.ref[dist.ProcessGroup]
    factory: GroupFactory


_guest_job: _GuestJob | None = None


def current_factory() -> GroupFactory | None:
    """The factory of the job that the default group belongs to, if hangless has any group in it."""
    world = dist.group.WORLD
    if isinstance(world, ProcessGroupHangless):
        return world._factory
    guest = _guest_job
    if guest is None or world is None or guest.world() is not world:
        return None
    has_left_outdated_run = guest.factory.job.closed and guest.factory.rendezvous.store.may_be_stale
    return None if has_left_outdated_run else guest.factory


def _on_group_named(name: str, ranks: Sequence[int]) -> None:
    """Records a group that this rank is not in, in case its members think that it is, and wait for it."""
    factory = current_factory()
    if factory and not factory.job.closed and factory.job.context.rank not in ranks:
        factory.job.registry.note_group_of_others(name, [int(rank) for rank in ranks])


@functools.cache
def watch_group_names() -> None:
    """From now on, the groups that leave this rank out are recorded too."""
    _world.watch_group_names(_on_group_named)


def _is_ours(group: object) -> bool:
    return isinstance(group, ProcessGroupHangless)


@functools.cache
def _patch_torch() -> object:
    """Makes the first group's patches, once. The cache also keeps the operator's registration alive."""
    watch_group_names()
    _world.keep_new_groups_from_splitting(_is_ours)
    _differentiable.patch_gathers(c10d.NAME)
    if _world.HAS_PYTHON_BACKENDS:
        return None
    return _world.route_all_gather_out(_is_ours)


def start_job(torch_store: _world.Store, rank: int, world_size: int, config: GroupConfig) -> GroupFactory:
    """Starts this rank's part in the job of a default group, whose store is `torch_store`."""
    global _guest_job
    if _guest_job:  # Its default group is gone, and torch has not told us.
        _guest_job.factory.job.leave("destroyed the default group")
        _guest_job = None
    settings = config.settings
    store = RendezvousStore.of_run(torch_store, rank, world_size, settings.timeout or config.timeout)
    member = _new_member(store, rank, world_size, settings, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    if parent := parent_of_checkpoint_helper(rank):
        role = f"async_save's helpers for {parent.title}"
        return _join(member._replace(title=role, role=role, home=parent), settings, store)
    # Each host has its own name for the job. Other jobs need one that holds on all of them.
    return _join(member._replace(title=job_title(store.first("name", member.job_name))), settings, store)


def start_side_job(request: Any, config: GroupConfig) -> GroupFactory:
    """Starts this process's part in a side group, which is a job of its own."""
    settings = config.settings
    rank, size = request.group_rank, request.group_size
    store = RendezvousStore.of_run(request.store, rank, size, settings.timeout or config.timeout)
    # The members have different launchers, whose counts of restarts need not agree.
    member = _new_member(store, rank, size, settings, attempt="0")
    title = side_group_title(request)
    has_watched_home = any(not job.context.info.role for job in running_jobs())
    home = None if has_watched_home else stock_home()
    return _join(member._replace(title=title, role=title, home=home), settings, store)


def _new_member(
    store: RendezvousStore, rank: int, world_size: int, settings: Settings, attempt: str
) -> JobMember:
    """Agrees with the other ranks of this host on the job's name and secret."""
    # Each rank proposes a name and a secret, and all on one host take the first proposal.
    proposal = f"{new_job_name()} {secrets.token_hex(16)}"
    name, secret = store.first(f"job {attempt} on {host_of(settings)}", proposal).split()
    return JobMember(name, secret, rank, world_size)


def _join(member: JobMember, settings: Settings, store: RendezvousStore) -> GroupFactory:
    factory = GroupFactory(member, settings, store)
    job = factory.job
    # Only the first rank on a host to have the warning logs it.
    if job.storage_warning and store.count(f"warnings of the disk on {host_of(settings)}") == 1:
        logging.getLogger("hangless").warning(f"hangless: {job.storage_warning}")
    return factory


def host_guest_job(factory: GroupFactory, world: dist.ProcessGroup) -> None:
    """Makes this the job of a default group that belongs to another backend."""
    global _guest_job
    factory.job.ends_with_last_group = False
    factory.job.registry.numbering = c10d.default_groups_made
    factory.rendezvous.is_guest = True
    _guest_job = _GuestJob(weakref.ref(world), factory)


def forget_guest_job(job: Job) -> None:
    """Lets go of a job that has ended. It holds the store, whose port the program may want to use again."""
    global _guest_job
    if _guest_job and _guest_job.factory.job is job:
        _guest_job = None


def _factory_for(request: Any, config: GroupConfig) -> GroupFactory:
    """The factory of the job that a new group belongs to. It starts that job if need be."""
    world = dist.group.WORLD
    factory = current_factory()
    if is_side_group(request):
        return start_side_job(request, config)
    if world is None:  # The new group is the default one.
        return start_job(request.store, request.group_rank, request.group_size, config)
    if factory and factory.job.context.forked:
        raise dist.DistBackendError(
            "hangless: a forked child cannot create a group in its parent's job. "
            "Create it in the parent, or start the child with spawn."
        )
    if factory is None:  # The first group of ours under another backend's default group.
        factory = start_job(_world.default_store(), world.rank(), world.size(), config)
        host_guest_job(factory, world)
    elif factory.is_only_watching:
        _warn_of_late_options(config, factory.job)
    return factory


def _warn_of_late_options(config: GroupConfig, job: Job) -> None:
    """The first group of ours would set the rank's options, had watch mode not started the job already."""
    late = [
        name
        for name in RANK_OPTIONS
        if getattr(config.options, name) is not None
        and getattr(config.settings, name) != getattr(job.context.settings, name)
    ]
    if late:
        variables = ", ".join(f"HANGLESS_{name.upper()}" for name in late)
        logging.getLogger("hangless").warning(
            f"hangless: this group's {', '.join(late)} cannot take effect, since watch mode has already "
            f"started this rank. Set {variables} instead, or set HANGLESS_WATCH=0."
        )


def create_process_group(request: Any, pg_options: Options | TakeoverRequest | None) -> ProcessGroupHangless:
    """Makes the group that torch's `request` describes, and waits for its other members."""
    takeover = None
    if isinstance(pg_options, TakeoverRequest):
        pg_options, takeover = pg_options
    world = dist.group.WORLD
    inherited = world._group.options if isinstance(world, ProcessGroupHangless) else None
    options = overlay(as_options(pg_options), inherited)
    settings = resolve(options)
    timeout = check_timeout(request.timeout)
    if is_copied_from_nccl(timeout) and isinstance(world, ProcessGroupHangless):
        timeout = world._group.timeout
    if not 0 <= request.group_rank < request.group_size:
        raise ArgumentError(
            f"hangless: rank {request.group_rank} is outside a world_size of {request.group_size}"
        )
    _patch_torch()
    lists_members = world is not None and request.global_ranks_in_group
    members = request.global_ranks_in_group if lists_members else range(request.group_size)
    by_split = world is not None and world.bound_device_id is not None
    config = GroupConfig(timeout, options, settings, takeover, by_split)
    while True:
        factory = _factory_for(request, config)
        group = factory.add_group(request.group_id, members, _world.description_of(request), config)
        try:
            group.form()
        except SupersededError:  # This rank joined a run that is over, and tries the next.
            factory.job.leave("joined a later run")
        else:
            break
    factory.rendezvous.store.may_be_stale = False
    return new_process_group(factory, group, request.store, _world.device_of_new_group())
