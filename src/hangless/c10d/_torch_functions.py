"""Our versions of the functions of torch.distributed that would refuse or miss a hangless group.

The wrappers in `_autoload` find each by the name of torch's function. It takes our process group, and then
all the arguments of that function, under torch's names for them.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hangless.c10d import _shrink, _split
from hangless.c10d._arguments import argument_error, valid_rank
from hangless.c10d._process_group import ProcessGroupHangless
from hangless.compat._world import NOT_IN_SPLIT


def monitored_barrier(
    ours: ProcessGroupHangless, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> None:
    if isinstance(timeout, float):
        timeout = timedelta(seconds=timeout)
    ours.monitored_barrier(timeout, wait_all_ranks)


def batch_isend_irecv(ours: ProcessGroupHangless, p2p_op_list: list[Any]) -> list[dist.Work]:
    """Launches CUDA sends and receives as one batch. Torch would not, and they could deadlock on NCCL."""
    one_by_one = dist.batch_isend_irecv.__wrapped__  # type: ignore[attr-defined]
    tensor = getattr(p2p_op_list[0], "tensor", None) if p2p_op_list else None
    if tensor is None or not tensor.is_cuda or ours._group.cuda is None:
        return one_by_one(p2p_op_list)  # type: ignore[no-any-return]
    ours._start_coalescing(torch.device("cuda", tensor.get_device()))
    try:
        one_by_one(p2p_op_list)
    except BaseException:
        vars(ours)["_batch"] = None  # Drops the batch, of which nothing has been sent.
        raise
    return [ours._end_coalescing()]


def _set_pg_timeout(ours: ProcessGroupHangless, timeout: timedelta, group: Any = None) -> None:
    ours.set_timeout(timeout)


def split_group(
    ours: ProcessGroupHangless,
    parent_pg: Any = None,
    split_ranks: Any = None,
    timeout: timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """`hangless.split_group`, with torch's arguments. The child must have its parent's backend."""
    name = ours.name()
    if backend is not None:
        parts = str(backend).lower().split(",")  # Each is a backend, or "device:backend".
        backends = {part.rpartition(":")[2] for part in parts}
        if backends != {name}:
            raise argument_error("split_group", f"backend is {backend!r}, but the parent's is {name!r}")
    child = _split.split_group(split_ranks, ours, timeout=timeout, options=pg_options, description=group_desc)
    return NOT_IN_SPLIT if child is None else child


def shrink_group(
    ours: ProcessGroupHangless,
    ranks_to_exclude: Any,
    group: Any = None,
    shrink_flags: int = 0,
    pg_options: Any = None,
) -> dist.ProcessGroup:
    """`hangless.shrink`, with torch's arguments: ranks count within the group, and a flag means abort."""
    members = ours._group.membership.members
    exclude = [
        members[valid_rank("shrink_group", "ranks_to_exclude", rank, len(members))]
        for rank in ranks_to_exclude
    ]
    return _shrink.shrink_with(ours, exclude, pg_options, may_drain=not shrink_flags)
