"""Makes a group when torch asks for one."""

from __future__ import annotations

import functools
import logging
import os
import secrets
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from hangless._options import Options, Settings, overlay, resolve
from hangless.c10d._process_group import ProcessGroupHangless, as_options, check_timeout, new_process_group
from hangless.c10d._takeover import Taken
from hangless.compat import _world
from hangless.group._config import GroupConfig
from hangless.group._factory import GroupFactory
from hangless.group.rendezvous._hosts import host_of
from hangless.group.rendezvous._store import RendezvousStore, SupersededError
from hangless.rank._errors import ArgumentError
from hangless.rank._job import JobMember
from hangless.record._folders import new_job_name


class _Guest(NamedTuple):
    """A job whose default group belongs to another backend. It lasts as long as that group."""

    world: weakref.ref[dist.ProcessGroup]
    factory: GroupFactory


_guest: _Guest | None = None


def current_factory() -> GroupFactory | None:
    """The factory of the job that the default group belongs to, if hangless has any group in it."""
    world = dist.group.WORLD
    if isinstance(world, ProcessGroupHangless):
        return world._factory
    guest = _guest
    if guest is None or world is None or guest.world() is not world:
        return None
    has_left_outdated_run = guest.factory.job.closed and guest.factory.rendezvous.store.may_be_stale
    return None if has_left_outdated_run else guest.factory


def _on_group_named(name: str, ranks: Sequence[int]) -> None:
    factory = current_factory()
    if factory and not factory.job.closed and factory.job.context.rank not in ranks:
        factory.job.registry.note_group_of_others(name, [int(rank) for rank in ranks])


@functools.cache
def _adapt_torch() -> object:
    _world.watch_group_names(_on_group_named)
    if _world.HAS_PYTHON_BACKENDS:
        return None
    return _world.route_all_gather_out(lambda group: isinstance(group, ProcessGroupHangless))


def _start_job(store: _world.Store, rank: int, world_size: int, settings: Settings) -> GroupFactory:
    global _guest
    if _guest:
        _guest.factory.job.leave("destroyed the default group")
        _guest = None
    board, host = RendezvousStore.of_run(store, rank, world_size), host_of(settings)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    name, secret = board.first(
        f"job {attempt} on {host}", f"{new_job_name()} {secrets.token_hex(16)}"
    ).split()
    factory = GroupFactory(JobMember(name, secret, rank, world_size), settings, board)
    job = factory.job
    if job.storage_warning and board.count(f"warnings of the disk on {host}") == 1:
        logging.getLogger("hangless").warning(f"hangless: {job.storage_warning}")
    return factory


def _join(request: Any, settings: Settings) -> GroupFactory:
    """The job that a new group belongs to."""
    global _guest
    world = dist.group.WORLD
    factory = current_factory()
    if world is None:
        return _start_job(request.store, request.group_rank, request.group_size, settings)
    if factory and factory.job.context.forked:
        raise dist.DistBackendError("hangless: a forked child cannot create a group in its parent's job")
    if factory is None:
        factory = _start_job(_world.default_store(), world.rank(), world.size(), settings)
        factory.job.ends_with_last_group = False
        factory.rendezvous.is_guest = True
        _guest = _Guest(weakref.ref(world), factory)
    return factory


def create_process_group(request: Any, pg_options: Options | Taken | None) -> ProcessGroupHangless:
    pg_options, takeover = pg_options if isinstance(pg_options, Taken) else (pg_options, None)
    world = dist.group.WORLD
    options = overlay(
        as_options(pg_options), world._group.options if isinstance(world, ProcessGroupHangless) else None
    )
    settings, timeout = resolve(options), check_timeout(request.timeout)
    if not 0 <= request.group_rank < request.group_size:
        raise ArgumentError(
            f"hangless: rank {request.group_rank} is outside a world_size of {request.group_size}"
        )
    _adapt_torch()
    members = (world is not None and request.global_ranks_in_group) or range(request.group_size)
    config = GroupConfig(timeout, options, settings, takeover)
    while True:
        factory = _join(request, settings)
        group = factory.add_group(request.group_id, members, _world.description_of(request), config)
        try:
            group.form()
        except SupersededError:
            factory.job.leave("joined a later run")
        else:
            break
    factory.rendezvous.store.may_be_stale = False
    return new_process_group(factory, group, request.store, _world.device_of_new_group())
