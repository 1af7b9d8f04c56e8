"""Torch's registry of process groups."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_internals: Any = torch._C._distributed_c10d
Store: TypeAlias = torch._C._distributed_c10d.Store

HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14"
BackendBase: Any = _internals.Backend if HAS_PYTHON_BACKENDS else object
_CALLS = ("Allreduce", "AllreduceCoalesced", "Allgather", "AllToAll", "Barrier", "Broadcast", "Gather")
OPTION_TYPES = frozenset(
    getattr(_internals, f"{call}Options") for call in (*_CALLS, "Reduce", "ReduceScatter", "Scatter")
)


def default_store() -> Store:
    return c10d._get_default_store()


def description_of(request: Any) -> str:
    """Older versions tell a backend the description only after it is made, but have it at hand."""
    if hasattr(request, "group_desc"):
        return str(request.group_desc)
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return str(frame.f_locals.get("group_desc", "")) if frame else ""


def refusing_backend(rank: int, size: int) -> Any:
    """Torch wants a backend inside every group. Whatever slips past ours into this one fails loudly."""
    options = _internals.FakeProcessGroup.Options()
    options.error_on_collective = True
    return _internals.FakeProcessGroup._create_internal(rank, size, options)


def install_backend(group: dist.ProcessGroup, backend: Any) -> None:
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)


def watch_group_names(listener: Callable[[str, Sequence[int]], None]) -> None:
    """Reports each numbered group, also those that this rank is not in and no backend hears of."""
    name_group = c10d._process_group_name

    @functools.wraps(name_group)
    def name_and_report(ranks: Any, use_hashed_name: bool) -> Any:
        name = name_group(ranks, use_hashed_name)
        if not use_hashed_name:
            listener(name, ranks)
        return name

    c10d._process_group_name = name_and_report


def route_all_gather_out(is_ours: Callable[[object], bool]) -> object:
    """Up to 2.13 this operator skips a Python group. The result must be kept for the route to stay."""
    operator = "_c10d_functional::all_gather_into_tensor_out"
    original = torch.library.get_kernel(operator, "CPU")

    def all_gather_out(keys: Any, input: torch.Tensor, size: int, name: Any, *, out: torch.Tensor) -> Any:
        group = _internals._resolve_process_group(name) if isinstance(name, str) else name
        if not is_ours(group):
            return original.call_boxed(keys, input, size, name, out=out)
        _internals._register_work(out, group._allgather_base(out, input))
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl(operator.partition("::")[2], all_gather_out, "CPU", with_keyset=True)
    return library
