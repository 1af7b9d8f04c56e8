"""Recognises the groups that are jobs of their own, and finds the job that their process came from.

A side group joins processes of several jobs, as a trainer's and an inference server's. Torch makes it as it
makes a default group: with a store of its own, and with ranks that are not those of any other group.
"""

from __future__ import annotations

import os
from typing import Any

import torch.distributed as dist

from hangless.compat import _world
from hangless.rank._job import job_title
from hangless.rank._links import program_name
from hangless.record._frames import sanitize
from hangless.record._open_files import identities_held_by
from hangless.record._snapshot import Link


def is_side_group(request: Any) -> bool:
    """Whether the group that torch is creating is neither the default one nor a part of that."""
    if request.global_ranks_in_group:
        return False
    return dist.is_initialized() or _world.description_of(request) != "default_pg"


def side_group_title(request: Any) -> str:
    return f'side group "{sanitize(request.group_id, 48)}"'


def stock_home() -> Link | None:
    """This process's place in the default group, for one that hangless does not watch."""
    if not dist.is_initialized():
        return None
    address = _world.address_of(_world.default_store())
    title = f"the job at {sanitize(address, 64)}" if address else "another job"
    return Link(title, dist.get_rank(), program=program_name(), is_home=True)


def parent_of_checkpoint_helper(rank: int) -> Link | None:
    """The rank that this process saves checkpoints for, if `async_save` has started it."""
    if not _world.is_checkpoint_helper():
        return None
    parents = identities_held_by(os.getppid())
    # Torch gives a helper the rank of its parent.
    titles = (job_title(parent.job) for parent in parents if parent.rank == rank and not parent.role)
    title = max(titles, default="the training job")
    return Link(title, rank, program=program_name(), is_home=True, is_parent=True)
