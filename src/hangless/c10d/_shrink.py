"""Replaces a group with one that has only its surviving ranks."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterable, Sequence

import torch.distributed as dist

from hangless._options import Options, inherit, overlay
from hangless.c10d._arguments import bad
from hangless.c10d._process_group import ProcessGroupHangless, as_options, front_of, new_process_group
from hangless.c10d._split import register
from hangless.compat import _world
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
    return shrink_with(front_of(group, "shrink"), exclude, None)


def shrink_with(
    front: ProcessGroupHangless, exclude: Iterable[int], options: Options | None, *, may_drain: bool = True
) -> ProcessGroupHangless:
    group, store, is_default = front._group, front.get_group_store(), front is dist.group.WORLD
    exclude = _checked_exclusions(exclude, group.membership.members)
    options, device = as_options(options), front.bound_device_id
    while True:
        _check_can_shrink(group)
        with contextlib.ExitStack() as stack:
            if is_default:  # The job outlives its groups until the arbiter has answered.
                group.job.ends_with_last_group = False
                stack.callback(_close, group.job)
            group, memory = _successor(group, exclude, options, is_default, may_drain, store)
        try:
            front = _open(group, memory, is_default)
            front.barrier().wait()
            if device is not None and group.gpu:
                front.bound_device_id = device
                front._backend.eager_connect_single_device(device)
        except CollectiveError as error:
            # A rank was lost after it had been counted in. Any that got through comes back with this verdict.
            if error.verdict.cause in (Cause.ABORTED, Cause.TRANSPORT):
                if is_default and not dist.is_initialized():
                    _close(group.job)
                raise
            exclude = error.verdict.culprits
        else:
            return front


def _check_can_shrink(group: Group) -> None:
    if group.job.forked:
        raise group.error()
    if group.job.closed or (group.departure and group.departure.how != SHRINKING) or group.has_shrunk:
        raise dist.DistBackendError(f"hangless: group {group.label} has been destroyed or has shrunk already")


def _close(job: Job) -> None:
    job.close(job.departure(SHRINKING))


def _successor(
    old: Group,
    exclude: Sequence[int],
    options: Options | None,
    is_default: bool,
    may_drain: bool,
    store: _world.Store,
) -> tuple[Group, int | None]:
    """The group of the survivors, yet to be formed, and its memory if they share a host."""
    job = old.job
    merged, settings = overlay(options, old.options), inherit(options, old.settings)
    # Leaving tells the ranks that still wait for this one, and harms no others.
    for group in reversed(job.open_groups()) if is_default else [old]:
        group.leave(SHRINKING, may_drain=may_drain and not (is_default and job.had_verdict))
    with contextlib.closing(ShrinkPorts(old, for_a_new_job=is_default)) as offer:
        admitted, memory = agree_on_survivors(old, exclude, offer.me)
        try:
            members = [peer.rank for peer in admitted.peers]
            board = offer.board(admitted, store)
            name, description = old.name_for("shrunk"), f"{old.title}:shrunk"
            if is_default:
                job = offer.new_job(admitted, board)
                name, description, members = (
                    _world.forget_all_groups(),
                    "default_pg",
                    list(range(len(members))),
                )
                board = job.board
            new = job.add_group(name, members, description, old.timeout, merged, settings, board)
            new.takeover = old.takeover
            return new, memory
        except BaseException:
            if memory is not None:
                os.close(memory)
            raise


def _open(group: Group, memory: int | None, is_default: bool) -> ProcessGroupHangless:
    job = group.job
    if is_default:  # If a member is lost meanwhile, the job is needed for another shrink.
        job.ends_with_last_group = False
    try:
        group.form(memory, failing_as=SHRINKING)
    except BaseException as error:
        if is_default and not isinstance(error, CollectiveError):
            _close(job)
        raise
    front = register(new_process_group(group, _world.PrefixStore(group.board.prefix, group.board.store())))
    if is_default:
        job.ends_with_last_group = True
        _world.make_default(front)
    return front
