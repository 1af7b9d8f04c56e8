"""Our versions of the functions of torch.distributed that would refuse or miss a hangless group.

The wrappers in `_autoload` find each by the name of torch's function. It takes our process group, and then
all the arguments of that function, under torch's names for them.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hangless.c10d import NAME, _shrink, _split
from hangless.c10d._arguments import argument_error, valid_rank
from hangless.c10d._process_group import ProcessGroupHangless
from hangless.compat._world import NOT_IN_SPLIT, default_timeout, does_split_sort_ranks, is_making_a_mesh
from hangless.group._takeover import Takeover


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


def _takeover_of_child(ours: ProcessGroupHangless, backend: str) -> Takeover | None:
    """The takeover for a split that keeps only these of its parent's backends. It can have no others."""
    takeover = ours._group.takeover
    available = takeover.by_device if takeover else dict.fromkeys(("cpu", "cuda"), NAME)
    kept: dict[str, str] = {}
    for part in backend.lower().split(","):  # Each is a backend, or "device:backend".
        matches = {device: name for device, name in available.items() if part in (name, f"{device}:{name}")}
        if not matches:
            parents = takeover.backend if takeover else NAME
            raise argument_error("split_group", f"backend is {backend!r}, but the parent's is {parents!r}")
        kept |= matches
    return Takeover(backend, kept) if takeover else None


def split_group(
    ours: ProcessGroupHangless,
    parent_pg: Any = None,
    split_ranks: Any = None,
    timeout: timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """`hangless.split_group`, with torch's arguments. A takeover of NCCL keeps torch's order of ranks."""
    takeover = ours._group.takeover if backend is None else _takeover_of_child(ours, str(backend))
    lists = _split.checked_lists(split_ranks, ours.size())
    is_as_nccl = ours.name() == "nccl"
    if timeout is None and ours._group.options.timeout is None and (is_as_nccl or is_making_a_mesh()):
        # Torch would give the child its default, so a short timeout of the parent must not fail it.
        timeout = max(ours._group.timeout, default_timeout(ours.name()))
    if is_as_nccl and does_split_sort_ranks():
        lists = [sorted(ranks) for ranks in lists]
    child = _split.split_with(ours, lists, timeout, pg_options, group_desc, takeover)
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
