"""Replaces a group with one that has only its surviving ranks."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterable, Mapping, Sequence

import torch.distributed as dist

from hangless._options import Options, inherit, overlay
from hangless.c10d._arguments import LooseOptions, argument_error
from hangless.c10d._process_group import (
    ProcessGroupHangless,
    as_options,
    new_process_group,
    our_process_group,
)
from hangless.c10d._split import register_with_torch
from hangless.compat import _world
from hangless.group._config import GroupConfig
from hangless.group._factory import GroupFactory
from hangless.group._group import Group
from hangless.group.rendezvous._shrink import agree_on_survivors
from hangless.group.rendezvous._shrink_ports import ShrinkPorts
from hangless.monitor._hosts import Host
from hangless.rank._errors import CollectiveError
from hangless.rank._job import Job
from hangless.record._events import EventKind, new_event
from hangless.record._snapshot import SHRINKING
from hangless.record._verdict import Cause, Verdict, headline


def _checked_exclusions(exclude: Iterable[int], members: Sequence[int]) -> list[int]:
    """Checks that `exclude` lists some of the members, but not all."""
    try:
        ranks = [operator.index(rank) for rank in exclude]
    except TypeError:
        raise argument_error("shrink", f"exclude must be a list of global ranks, not {exclude!r}") from None
    if non_members := set(ranks).difference(members):
        raise argument_error(
            "shrink", f"exclude has rank {min(non_members)}, but the group's global ranks are {list(members)}"
        )
    if set(ranks) == set(members):
        raise argument_error("shrink", "exclude has all of the group's ranks")
    return ranks


def shrink(group: dist.ProcessGroup | None = None, *, exclude: Iterable[int] = ()) -> dist.ProcessGroup:
    """Returns a working group of the ranks that are left, in their old order. Each of them calls this.

    With no group, the default one is replaced, ranks are numbered anew, and all other groups are
    destroyed. `exclude` takes global ranks. A rank that is left out gets a DistBackendError.
    """
    return shrink_with(our_process_group(group, "shrink"), exclude, None)


def shrink_with(
    process_group: ProcessGroupHangless,
    exclude: Iterable[int],
    options: Options | None,
    *,
    may_drain: bool = True,
) -> ProcessGroupHangless:
    """Shrinks the group, and then its successor for as long as further ranks are lost meanwhile.

    `options` overrides the old group's. With `may_drain`, pending calls may first finish.
    """
    job = process_group._factory.job
    # A side group is the only group of its job.
    is_side_group = job.context.info.role and process_group is not dist.group.WORLD
    with job.kept_open() if is_side_group else contextlib.nullcontext():
        return _shrink(process_group, exclude, options, may_drain)


def _shrink(
    process_group: ProcessGroupHangless, exclude: Iterable[int], options: Options | None, may_drain: bool
) -> ProcessGroupHangless:
    factory = process_group._factory
    group = process_group._group
    store = process_group.get_group_store()
    device = process_group.bound_device_id
    is_default = process_group is dist.group.WORLD
    exclude = _checked_exclusions(exclude, group.membership.members)
    options = as_options(options)
    gpu = group.cuda.communicator.device if group.cuda else None
    old = group
    hosts = factory.rendezvous.directory.host_of_rank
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
            factory, group, memory = _create_successor(factory, group, exclude, config, is_default, store)
        try:
            process_group = _form_successor(factory, group, memory, is_default)
            process_group._barrier(LooseOptions()).wait()  # On the CPU, whatever has become of the GPUs.
            if group.cuda:  # The new rank would be a poor guess for a barrier's GPU.
                group.cuda.communicator.device = gpu
            if device is not None and group.cuda:
                process_group.bound_device_id = device
                process_group._backend.eager_connect_single_device(device)
        except CollectiveError as error:
            # A rank was lost after the arbiter had admitted it, so the new group shrinks in turn. A rank that
            # got through the barrier gets the same verdict at its next call, and can join in from there.
            if error.verdict.cause in (Cause.ABORTED, Cause.TRANSPORT):
                if is_default and not dist.is_initialized():
                    factory.job.leave(SHRINKING)
                raise
            exclude = error.verdict.culprits
        else:
            if old.supervised.verdict and group.supervised.rank == 0:
                _publish_recovery(old, old.supervised.verdict, hosts, group.supervised.size)
            return process_group


def _publish_recovery(old: Group, verdict: Verdict, hosts: Mapping[int, Host], size: int) -> None:
    """`hosts` is empty for a job on one host. The event has the old job's name and rank numbers."""
    here = old.context.ledger.identity.host
    names = (hosts[rank].name if rank in hosts else here for rank in verdict.culprits)
    message = (
        f"recovered: group {old.supervised.label} goes on with {size} of its {old.supervised.size} ranks, "
        f"after this verdict: {headline(verdict)}"
    )
    details = {"cause": verdict.cause, "culprits": verdict.culprits, "hosts": tuple(dict.fromkeys(names))}
    old.context.events.publish(new_event(EventKind.RECOVERY, message, **details))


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


def _create_successor(
    factory: GroupFactory,
    old: Group,
    exclude: Sequence[int],
    config: GroupConfig,
    is_default: bool,
    old_store: _world.Store,
) -> tuple[GroupFactory, Group, int | None]:
    """Has the arbiter decide who survives, and makes their group, which is yet to be formed.

    Returns its factory, the group, and the descriptor of its shared memory if the survivors are on one host.
    The successor of a default group belongs to a new job, since the ranks are numbered anew.
    """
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


def _form_successor(
    factory: GroupFactory, group: Group, memory: int | None, is_default: bool
) -> ProcessGroupHangless:
    """Waits for the survivors' group to form, and gives it to torch."""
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
    process_group = register_with_torch(new_process_group(factory, group, store))
    if is_default:
        job.ends_with_last_group = True
        _world.make_default(process_group)
    return process_group
