"""Splits a group into smaller ones."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from hangless._options import Options, inherit, overlay
from hangless.c10d._arguments import LooseOptions, bad
from hangless.c10d._process_group import (
    ProcessGroupHangless,
    as_options,
    check_timeout,
    new_process_group,
    our_process_group,
)
from hangless.compat import _world
from hangless.group._config import GroupConfig

_CALL = "split_group"


def _checked_lists(split_ranks: Iterable[Iterable[int]], size: int) -> list[list[int]]:
    try:
        lists = [[operator.index(rank) for rank in ranks] for ranks in split_ranks]
    except TypeError:
        raise bad(
            _CALL, f"split_ranks must be lists of ranks, such as [[0, 1], [2, 3]], not {split_ranks!r}"
        ) from None
    if not lists or not all(lists):
        raise bad(_CALL, f"split_ranks and its lists must not be empty, but it is {lists}")
    seen = set()
    for rank in (rank for ranks in lists for rank in ranks):
        if not 0 <= rank < size:
            raise bad(_CALL, f"split_ranks has rank {rank}, but the parent's ranks are 0 to {size - 1}")
        if rank in seen:
            raise bad(_CALL, f"split_ranks has rank {rank} more than once; its lists must not overlap")
        seen.add(rank)
    return sorted(lists)


def split_group(
    split_ranks: Iterable[Iterable[int]],
    parent: dist.ProcessGroup | None = None,
    *,
    timeout: timedelta | None = None,
    options: Options | None = None,
    description: str | None = None,
) -> dist.ProcessGroup | None:
    """This rank's child group, or None if no list has it. All of the parent's ranks pass the same lists.

    Ranks are relative to the parent and keep the order given. What is not given is the parent's.
    """
    front = our_process_group(parent, _CALL)
    group = front._group
    lists = _checked_lists(split_ranks, group.size)
    inherited, settings = group.options, group.settings
    if timeout is not None and inherited.timeout is not None:  # The caller's own comes first.
        inherited, settings = (
            dataclasses.replace(inherited, timeout=None),
            dataclasses.replace(settings, timeout=None),
        )
    timeout = group.timeout if timeout is None else check_timeout(timeout)
    options = as_options(options)
    merged, settings = overlay(options, inherited), inherit(options, settings)

    work = front._run(_CALL, LooseOptions(), (), group.engine.agree_on_split, str(lists))
    work.wait()
    mine = next((ranks for ranks in lists if group.rank in ranks), None)
    # The split's place in the parent's order is the same on every rank, whatever each has created.
    place = f"{work.op.seq}.{lists.index(mine) if mine else 'none'}"
    name = group.name_for(f"split-{place}")
    nccl = (
        group.cuda.split(mine or (), name, settings.backend_options, group.timeout_ns) if group.cuda else None
    )
    if mine is None:
        return None
    members = [group.membership.members[rank] for rank in mine]
    description = f"{group.membership.title}:split:{place}" if description is None else str(description)
    config = GroupConfig(timeout, merged, settings, group.takeover)
    child = front._factory.add_group(name, members, description, config, group.store)
    child.form()
    if nccl and child.cuda and group.cuda:
        child.cuda.communicator.adopt(nccl, group.cuda.communicator.device)
    store = _world.PrefixStore(name, front.get_group_store())
    return register(new_process_group(front._factory, child, store, front.bound_device_id))


def register(front: ProcessGroupHangless) -> ProcessGroupHangless:
    membership = front._group.membership
    _world.register(front, membership.name, membership.description, membership.members)
    if takeover := front._group.takeover:
        _world.name_backends(front, *takeover)
    return front
