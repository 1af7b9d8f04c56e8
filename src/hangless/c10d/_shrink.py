"""Replaces a group with one that has only its surviving ranks."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterable, Sequence

import torch.distributed as dist
from msgspec.structs import replace

from hangless._options import Options, inherit, overlay
from hangless.c10d._arguments import bad
from hangless.c10d._front import ProcessGroupHangless, front_of
from hangless.c10d._split import register
from hangless.compat import _world
from hangless.group._errors import CollectiveError
from hangless.group._job import Job
from hangless.group._shrink import agree_on_survivors
from hangless.monitor._protocol import Admitted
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
    exclude = _checked_exclusions(exclude, front._group.membership.members)
    while True:
        front = _shrink_once(front, exclude, options, may_drain)
        try:
            front.barrier().wait()
        except CollectiveError as error:
            # A rank was lost after it had been counted in. Any that got through comes back with this verdict.
            if error.verdict.cause is Cause.ABORTED:
                raise
            exclude = error.verdict.culprits
        else:
            return front


def _shrink_once(
    front: ProcessGroupHangless, exclude: Sequence[int], options: Options | None, may_drain: bool
) -> ProcessGroupHangless:
    old, job = front._group, front._group.job
    merged, settings = overlay(options, old.options), inherit(options, old.settings)
    if job.forked:
        raise old.error()
    if job.closed or (old.departure and old.departure.how != SHRINKING) or old.has_shrunk:
        raise dist.DistBackendError(f"hangless: group {old.label} has been destroyed or has shrunk already")
    is_default = front is dist.group.WORLD
    with contextlib.ExitStack() as stack:
        if is_default:  # The job outlives its groups until the arbiter has answered.
            job.ends_with_last_group = False
            stack.callback(lambda: job.close(job.departure(SHRINKING)))
        # Leaving tells the ranks that still wait for this one, and harms no others.
        for group in reversed(job.open_groups()) if is_default else [old]:
            group.leave(SHRINKING, may_drain=may_drain and not (is_default and job.had_verdict))
        admitted, memory = agree_on_survivors(old, exclude)
        stack.callback(os.close, memory)
        members, store = [peer.rank for peer in admitted.peers], front.get_group_store()
        name, description = old.name_for("shrunk"), f"{old.title}:shrunk"
        if is_default:
            new_job = _renumbered(job, admitted)
            name, description, members = _world.forget_all_groups(), "default_pg", list(range(len(members)))
            if new_job.folder:  # The old store may have gone with its host.
                store = _world.FileStore(str(new_job.folder / "store"))
        new = (new_job if is_default else job).add_group(
            name, members, description, old.timeout, merged, settings
        )
        new.form(memory=os.dup(memory))
    shrunk = register(ProcessGroupHangless(new, _world.PrefixStore(admitted.job, store)))
    if is_default:
        _world.make_default(shrunk)
    return shrunk


def _renumbered(old: Job, admitted: Admitted) -> Job:
    """New rank numbers make a new job, with ledgers and verdicts in those numbers."""
    peers = [replace(peer, rank=rank, ledger_fd=-1) for rank, peer in enumerate(admitted.peers)]
    rank = [peer.rank for peer in admitted.peers].index(old.rank)
    return Job(admitted.job, admitted.secret, rank, len(peers), old.settings, peers)
