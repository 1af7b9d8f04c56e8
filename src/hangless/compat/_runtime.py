"""Torch's internals outside torch.distributed: autograd, the profiler, the compiler and sparse tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

# These three are bound directly, with no Python frame, because every call asks them.
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
"""How many dispatch modes are active. While there is none, no call is being traced."""
may_graphs_await: Callable[[], bool] = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input
"""Whether compiled graphs are allowed to wait for calls that were begun outside them."""

DLPACK_API: object = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
"""The capsule of C functions by which native code can read a tensor's address, shape and strides."""

known_to_graphs: dict[int, set[dist.Work]] = {}
"""For each storage, the handles that `let_graphs_await` has registered and that nobody has waited for."""


def is_being_traced() -> bool:
    """Whether `make_fx` is tracing. Our calls bypass torch's dispatcher, so its graph would lack them."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def fail_future(future: torch.futures.Future[Any], error: Exception) -> None:
    """Like `set_exception`, but each waiter raises a copy.

    The future holds the exception in C++, unseen by the garbage collector. With a traceback, which
    leads back to the future, neither would ever be freed, nor the call's tensors.
    """

    def raise_copy(stored: Exception) -> None:
        raise copy.copy(stored)

    future._set_unwrap_func(raise_copy)
    future.set_result(copy.copy(error))


def is_in_backward() -> bool:
    """Whether this thread is running a part of a backward pass."""
    return torch._C._current_graph_task_id() != -1


def is_waiting_for_backward(frame: FrameType | None) -> bool:
    """Whether a thread's innermost frame is the one that hands a graph to autograd's threads."""
    return frame is not None and frame.f_code.co_name == "_engine_run_backward"


def is_finishing_backward() -> bool:
    """Whether the graph has run, and this is one of the callbacks queued for its end."""
    return torch._C._current_autograd_node() is None


def run_after_backward(callback: Callable[[], object]) -> None:
    """Queues `callback` for the end of the backward pass that this thread is in."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


def hide_from_compiler(*owners: object) -> None:
    """Makes torch.compile run these functions or classes' methods, and all that they call, untraced.

    It covers only the methods that each class defines itself, so a base or a subclass has to be listed too.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for owner in owners:
        for method in vars(owner).values() if isinstance(owner, type) else [owner]:
            if hasattr(method, "__code__"):
                frames.set_code_exec_strategy(method.__code__, skip)


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """Waits for the real tensor behind a functional collective's result. Any other is returned as it is."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return tensor.wait()  # type: ignore[attr-defined, no-any-return]
    return tensor


def let_graphs_await(tensors: Iterable[torch.Tensor], work: dist.Work) -> None:
    """Registers a handle with torch, which is needed while `may_graphs_await`."""
    for tensor in tensors:
        if not tensor.is_sparse:
            torch._C._distributed_c10d._register_work(tensor, work)
            known_to_graphs.setdefault(tensor.untyped_storage()._cdata, set()).add(work)


def take_back_from_graphs(tensors: Iterable[torch.Tensor], work: dist.Work) -> None:
    """Undoes `let_graphs_await` for a handle that has been waited for.

    Torch lets go of Python's handles only by waiting for all those of a storage, so the last one does that.
    """
    for tensor in tensors:
        storage = 0 if tensor.is_sparse else tensor.untyped_storage()._cdata
        unawaited = known_to_graphs.get(storage, set())
        unawaited.discard(work)
        if not unawaited and known_to_graphs.pop(storage, None) is not None:
            torch.ops._c10d_functional.wait_tensor(tensor.detach())


def premul_factor(op: Any) -> Any:
    """The number or tensor by which a `PREMUL_SUM` multiplies."""
    return op.__getstate__()[1]


def complex_behind(tensor: torch.Tensor) -> torch.Tensor:
    """The complex tensor of which this is the real view, or else the tensor itself.

    Torch passes such a view for a complex tensor, but new entries in a sparse view would miss its base.
    """
    base = tensor._base
    if base is not None and base.is_complex() and tensor.shape == (*base.shape, 2):
        return base
    return tensor


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values, whether or not the tensor is coalesced."""
    return tensor._indices(), tensor._values()


def set_sparse_parts(tensor: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    """Replaces a sparse tensor's entries. The indices must be sorted and distinct."""
    # On torch 2.11 the public constructor warns, whatever it is told.
    make = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors
    like = {"dtype": tensor.dtype, "layout": tensor.layout, "device": tensor.device, "is_coalesced": True}
    tensor.copy_(make(tensor.sparse_dim(), tensor.dense_dim(), tensor.shape, indices, values, **like))
