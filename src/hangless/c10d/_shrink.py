"""Replaces a group with one that has only its surviving ranks."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterable, Sequence

import torch.distributed as dist

from hangless._options import Options, inherit, overlay
from hangless.c10d._arguments import bad
from hangless.c10d._process_group import (
    ProcessGroupHangless,
    as_options,
    new_process_group,
    our_process_group,
)
from hangless.c10d._split import register
from hangless.compat import _world
from hangless.group._config import GroupConfig
from hangless.group._factory import GroupFactory
from hangless.group._group import Group
from hangless.group.rendezvous._shrink import agree_on_survivors
from hangless.group.rendezvous._shrink_ports import ShrinkPorts
from hangless.rank._errors import CollectiveError
from hangless.rank._job import Job
from hangless.record._snapshot import SHRINKING
from hangless.record._verdict import Cause


def _checked_exclusions(exclude: Iterable[int], members: Sequence[int]) -> list[int]:
    try:
        ranks = [operator.index(rank) for rank in exclude]
    except TypeError:
        raise bad("shrink", f"exclude must be a list of global ranks, not {exclude!r}") from None
    if strangers := set(ranks).difference(members):
        raise bad(
            "shrink", f"exclude has rank {min(strangers)}, but the group's global ranks are {list(members)}"
        )
    if set(ranks) == set(members):
        raise bad("shrink", "exclude has all of the group's ranks")
    return ranks


def shrink(group: dist.ProcessGroup | None = None, *, exclude: Iterable[int] = ()) -> dist.ProcessGroup:
    """Returns a working group of the ranks that are left, in their old order. Each of them calls this.

    With no group, the default one is replaced, ranks are numbered anew, and all other groups are
    destroyed. `exclude` takes global ranks. A rank that is left out gets a DistBackendError.
    """
    return shrink_with(our_process_group(group, "shrink"), exclude, None)


def shrink_with(
    front: ProcessGroupHangless, exclude: Iterable[int], options: Options | None, *, may_drain: bool = True
) -> ProcessGroupHangless:
    """Shrinks the group, again and again if further ranks are lost meanwhile."""
    factory = front._factory
    group = front._group
    store = front.get_group_store()
    device = front.bound_device_id
    is_default = front is dist.group.WORLD
    exclude = _checked_exclusions(exclude, group.membership.members)
    options = as_options(options)
    while True:
        _check_can_shrink(factory.job, group)
        with contextlib.ExitStack() as stack:
            if is_default:  # The job outlives its groups until the arbiter has answered.
                factory.job.ends_with_last_group = False
                stack.callback(factory.job.leave, SHRINKING)
            config = GroupConfig(
                group.timeout,
                overlay(options, group.options),
                inherit(options, group.settings),
                group.takeover,
            )
            _leave(factory.job, group, is_default, may_drain)
            factory, group, memory = _successor(factory, group, exclude, config, is_default, store)
        try:
            front = _open(factory, group, memory, is_default)
            front.barrier().wait()
            if device is not None and group.cuda:
                front.bound_device_id = device
                front._backend.eager_connect_single_device(device)
        except CollectiveError as error:
            # A rank was lost after it had been counted in. Any that got through comes back with this verdict.
            if error.verdict.cause in (Cause.ABORTED, Cause.TRANSPORT):
                if is_default and not dist.is_initialized():
                    factory.job.leave(SHRINKING)
                raise
            exclude = error.verdict.culprits
        else:
            return front


def _check_can_shrink(job: Job, group: Group) -> None:
    if group.context.forked:
        raise group.error()
    departure = group.supervised.departure
    was_destroyed = departure is not None and departure.how != SHRINKING
    if job.closed or was_destroyed or group.supervised.has_shrunk:
        raise dist.DistBackendError(f"hangless: group {group.label} has been destroyed or has shrunk already")


def _leave(job: Job, old: Group, is_default: bool, may_drain: bool) -> None:
    """Leaves the group, or for the default group all groups. That tells the ranks that wait in them."""
    if not is_default:
        old.supervised.leave(SHRINKING, may_drain=may_drain)
        return
    for group in reversed(job.registry.open_groups()):
        group.leave(SHRINKING, may_drain=may_drain and not job.context.had_verdict)


def _successor(
    factory: GroupFactory,
    old: Group,
    exclude: Sequence[int],
    config: GroupConfig,
    is_default: bool,
    old_store: _world.Store,
) -> tuple[GroupFactory, Group, int | None]:
    """The survivors' group, yet to be formed, with its factory, and its memory if they share a host."""
    ports = ShrinkPorts(old.supervised, factory.rendezvous.directory, for_a_new_job=is_default)
    with contextlib.closing(ports):
        admitted, memory = agree_on_survivors(old.supervised, old.timeout_ns / 1e9, exclude, ports.me)
        try:
            store = ports.new_store(admitted, old_store)
            if is_default:
                member = ports.member_of_new_job(admitted)
                factory = GroupFactory(member, old.context.settings, store)
                ports.hand_over(admitted, factory.rendezvous, member.rank, factory.job.folder)
                name = _world.forget_all_groups()
                new = factory.add_group(name, range(member.world_size), "default_pg", config)
            else:
                members = [peer.rank for peer in admitted.peers]
                description = f"{old.membership.title}:shrunk"
                new = factory.add_group(old.name_for("shrunk"), members, description, config, store)
            return factory, new, memory
        except BaseException:
            if memory is not None:
                os.close(memory)
            raise


def _open(factory: GroupFactory, group: Group, memory: int | None, is_default: bool) -> ProcessGroupHangless:
    job = factory.job
    if is_default:  # If a member is lost meanwhile, the job is needed for another shrink.
        job.ends_with_last_group = False
    try:
        group.form(memory, failing_as=SHRINKING)
    except BaseException as error:
        if is_default and not isinstance(error, CollectiveError):
            job.leave(SHRINKING)
        raise
    store = _world.PrefixStore(group.store.prefix, group.store.store())
    front = register(new_process_group(factory, group, store))
    if is_default:
        job.ends_with_last_group = True
        _world.make_default(front)
    return front
