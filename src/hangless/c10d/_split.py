"""Splits a group into smaller ones."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from hangless._options import Options, inherit, overlay
from hangless.c10d._arguments import LooseOptions, argument_error
from hangless.c10d._process_group import (
    ProcessGroupHangless,
    as_options,
    check_timeout,
    is_copied_from_nccl,
    new_process_group,
    our_process_group,
)
from hangless.compat import _world
from hangless.group._config import GroupConfig
from hangless.group._takeover import Takeover

_CALL = "split_group"


def checked_lists(split_ranks: Iterable[Iterable[int]], size: int) -> list[list[int]]:
    """Checks `split_ranks` for a parent of this size, and returns it as lists of ints."""
    try:
        lists = [[operator.index(rank) for rank in ranks] for ranks in split_ranks]
    except TypeError:
        raise argument_error(
            _CALL, f"split_ranks must be lists of ranks, such as [[0, 1], [2, 3]], not {split_ranks!r}"
        ) from None
    if not lists or not all(lists):
        raise argument_error(_CALL, f"split_ranks and its lists must not be empty, but it is {lists}")
    seen = set()
    for rank in (rank for ranks in lists for rank in ranks):
        if not 0 <= rank < size:
            raise argument_error(
                _CALL, f"split_ranks has rank {rank}, but the parent's ranks are 0 to {size - 1}"
            )
        if rank in seen:
            raise argument_error(
                _CALL, f"split_ranks has rank {rank} more than once; its lists must not overlap"
            )
        seen.add(rank)
    return lists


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
    process_group = our_process_group(parent, _CALL)
    lists = checked_lists(split_ranks, process_group.size())
    return split_with(process_group, lists, timeout, options, description, process_group._group.takeover)


def split_with(
    process_group: ProcessGroupHangless,
    lists: list[list[int]],
    timeout: timedelta | None,
    options: Options | None,
    description: str | None,
    takeover: Takeover | None,
) -> dist.ProcessGroup | None:
    """Splits the group by lists that have been checked. `takeover` is the children's."""
    group = process_group._group
    lists = sorted(lists)  # So that ranks need not pass them in the same order.
    if is_copied_from_nccl(timeout):
        timeout = None
    inherited = group.options
    settings = group.settings
    if timeout is not None and inherited.timeout is not None:  # The argument beats an inherited option.
        inherited = dataclasses.replace(inherited, timeout=None)
        settings = dataclasses.replace(settings, timeout=None)
    timeout = group.timeout if timeout is None else check_timeout(timeout)
    options = as_options(options)
    merged = overlay(options, inherited)
    settings = inherit(options, settings)

    # A collective on the parent, which fails with a verdict unless all ranks passed the same lists.
    work = process_group._run(_CALL, LooseOptions(), (), group.engine.agree_on_split, str(lists))
    work.wait()
    own_ranks = next((ranks for ranks in lists if group.rank in ranks), None)
    # The split's place in the parent's order is the same on every rank, whatever each has created.
    place = f"{work.op.seq}.{lists.index(own_ranks) if own_ranks else 'none'}"
    name = group.name_for(f"split-{place}")
    nccl = None
    is_for_nccl = takeover is None or takeover.name == "nccl"
    if group.cuda and is_for_nccl:  # NCCL needs all of the parent's ranks for a split, even those in no list.
        nccl = group.cuda.split(own_ranks or (), name, settings.backend_options, group.timeout_ns)
    if own_ranks is None:
        return None
    members = [group.membership.members[rank] for rank in own_ranks]
    description = f"{group.membership.title}:split:{place}" if description is None else str(description)
    config = GroupConfig(timeout, merged, settings, takeover)
    child = process_group._factory.add_group(name, members, description, config, group.store)
    child.form()
    if nccl and child.cuda and group.cuda:
        child.cuda.communicator.adopt(nccl, group.cuda.communicator.device)
    store = _world.PrefixStore(name, process_group.get_group_store())
    return register_with_torch(
        new_process_group(process_group._factory, child, store, process_group.bound_device_id)
    )


def register_with_torch(process_group: ProcessGroupHangless) -> ProcessGroupHangless:
    """Enters in torch's tables a group that a split or a shrink has made without torch, and returns it."""
    membership = process_group._group.membership
    _world.register(process_group, membership.name, membership.description, membership.members)
    if takeover := process_group._group.takeover:
        _world.name_backends(process_group, *takeover)
    return process_group
