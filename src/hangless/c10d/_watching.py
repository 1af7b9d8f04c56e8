"""Begins to watch a stock group as torch makes it, and starts this rank's part in the job with the first.

No step here waits for another rank, so a job in which only some ranks are watched runs like any other.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from msgspec.structs import replace

from hangless import c10d
from hangless._options import WATCH, Options, Settings, is_watch_on, resolve
from hangless.c10d import NAME, _create
from hangless.c10d._other_jobs import is_side_group
from hangless.compat import _patches, _recorder, _world
from hangless.group._config import GroupConfig
from hangless.group._factory import GroupFactory, described
from hangless.group.rendezvous._background_discovery import BackgroundDiscovery
from hangless.rank._job import Job
from hangless.watch import _wrappers
from hangless.watch._group import WatchedGroup
from hangless.watch._warnings import harmlessly, warn_once

# After this, a store that does not answer is left to torch, and the job is not watched.
_MAX_STORE_TIMEOUT = timedelta(seconds=60)


class _Request(NamedTuple):
    """What torch would tell a backend of ours about the group."""

    store: _world.Store
    group_rank: int
    group_size: int
    global_ranks_in_group: Sequence[int]
    group_id: str
    group_desc: str


class _Creation(NamedTuple):
    """A stock group that is being made."""

    group: WatchedGroup
    factory: GroupFactory
    is_default: bool
    is_name_new: bool


def new_group(create: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Calls `create`, torch's `_new_process_group_helper`, and watches the group that it makes."""
    creation = None
    with harmlessly():
        call = inspect.signature(create).bind(*args, **named)
        call.apply_defaults()
        creation = _begin(call.arguments)
        args, named = call.args, call.kwargs
    if creation is None:
        return create(*args, **named)
    try:
        process_group, store = create(*args, **named)
    except BaseException as error:
        with harmlessly():
            creation.group.on_creation_failed(error)
        raise
    with harmlessly():
        creation.group.on_created(process_group, is_name_new=creation.is_name_new)
        _wrappers.GROUPS[process_group] = creation.group
        if creation.is_default:
            _create.host_guest_job(creation.factory, process_group)
    return process_group, store


def _begin(arguments: dict[str, Any]) -> _Creation | None:
    """Records that the creation begins. None if the group is not to be watched. It may set the timeout."""
    # Without the variable, this is a plain `hangless run`, which changes nothing in a stock group.
    is_asked_for = bool(os.environ.get(WATCH))
    if (is_asked_for and not is_watch_on(os.environ[WATCH])) or arguments["group_rank"] is None:
        return None
    backends = set(_world.backends_by_device(arguments["backend"]).values())
    if not backends or not backends.isdisjoint((NAME, "fake")):
        return None
    if unknown := sorted(name for name in backends if name != "gloo" and not name.startswith("nccl")):
        if is_asked_for:
            warn_once(f'it knows Gloo and NCCL, but not "{unknown[0]}"')
        return None
    name = arguments["group_name"]
    store = _world.PrefixStore(f"{name}/", arguments["store"])  # As torch's group will have it.
    members = arguments["global_ranks_in_group"]
    size = arguments["group_size"]
    request = _Request(store, arguments["group_rank"], size, members, name, arguments["group_desc"] or "")
    is_own_job = not members
    factory = None if is_own_job else _open_factory()
    if not is_own_job and (factory is None or factory.job.context.rank not in members):
        return None
    settings = resolve(Options())
    if is_asked_for and settings.timeout:
        arguments["timeout"] = settings.timeout
    timeout = arguments["timeout"]
    _install()
    is_default = is_own_job and not is_side_group(request)
    factory = factory or _start_job(request, settings, timeout, is_default=is_default)

    job = factory.job
    membership = described(
        job.registry.new_membership(name, members or range(size)), request.group_desc, settings
    )
    world = dist.group.WORLD
    membership = replace(membership, by_split=world is not None and world.bound_device_id is not None)
    waits_for_all = "gloo" in backends and _recorder.gloo_waits_for_members()
    group = WatchedGroup(job, membership, timeout, waits_for_all=waits_for_all)
    if is_own_job:
        group.on_end = functools.partial(_create.forget_guest_job, job)
    return _Creation(group, factory, is_default, name.isdecimal() and c10d.default_groups_made == 1)


def _open_factory() -> GroupFactory | None:
    """The factory of the default group's job, if all ranks are in that. A subgroup's ranks are not enough."""
    world = dist.group.WORLD
    factory = _create.current_factory()
    if factory is None or factory.job.closed or world is None:
        return None
    return factory if world in _wrappers.GROUPS or not factory.rendezvous.is_guest else None


def _start_job(
    request: _Request, settings: Settings, timeout: timedelta, *, is_default: bool
) -> GroupFactory:
    store_timeout = min(timeout or _MAX_STORE_TIMEOUT, _MAX_STORE_TIMEOUT)
    config = GroupConfig(store_timeout, Options(), settings, None)
    if is_default:
        factory = _create.start_job(request.store, request.group_rank, request.group_size, config)
    else:
        factory = _create.start_side_job(request, config)
    factory.is_only_watching = True
    job = factory.job
    job.ends_with_last_group = False
    discovery = BackgroundDiscovery(factory.rendezvous, request.group_size, _warn_of_hosts)
    job.closers.append(discovery.close)
    return factory


def _warn_of_hosts(error: Exception) -> None:
    warn_once(f"the job's other hosts could not be found ({type(error).__name__}: {str(error)[:200]})")


@functools.cache
def _install() -> None:
    _wrappers.install()
    _create.watch_group_names()
    register = _patches.REGISTER_GROUP.current()

    @functools.wraps(register)
    def register_and_watch(name: str, group: dist.ProcessGroup) -> Any:
        result = register(name, group)
        with harmlessly():
            factory = _open_factory()
            members = _world.members_of_split()
            if factory and members and type(group) is dist.ProcessGroup:
                _watch_split(factory.job, group, members)
        return result

    _patches.REGISTER_GROUP.install(register_and_watch)


def _watch_split(job: Job, process_group: dist.ProcessGroup, members: list[int]) -> None:
    """Watches a group that torch has split or shrunk from another. Its creation is over, and was not seen."""
    # Torch's name for it may differ between the ranks.
    membership = job.registry.new_membership("split", members)
    membership = described(membership, process_group.group_desc, job.context.settings)
    group = WatchedGroup(job, membership, _recorder.timeout_of(process_group), waits_for_all=False)
    group.on_created(process_group, is_name_new=False)
    _wrappers.GROUPS[process_group] = group
