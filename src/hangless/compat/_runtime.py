"""Autograd, the profiler and the compiler."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
# For each storage, the works in torch's registry that nobody has waited for.
known_to_graphs: dict[int, set[dist.Work]] = {}
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def is_being_traced() -> bool:
    """A call that does not pass through torch's dispatcher would be missing from the graph."""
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
    return torch._C._current_graph_task_id() != -1


def is_waiting_for_backward(frame: FrameType | None) -> bool:
    """Whether a thread's innermost frame is the one that hands a graph to autograd's threads."""
    return frame is not None and frame.f_code.co_name == "_engine_run_backward"


def is_finishing_backward() -> bool:
    """Whether the graph has run, and this is one of the callbacks queued for its end."""
    return torch._C._current_autograd_node() is None


def run_after_backward(callback: Callable[[], object]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


def hide_from_compiler(*classes: type) -> None:
    """Their methods, and all that they call, run as they are under torch.compile."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in (method for kind in classes for method in vars(kind).values()):
        if hasattr(method, "__code__"):
            frames.set_code_exec_strategy(method.__code__, skip)


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a functional collective stands in for a tensor that may still be on its way."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return tensor.wait()  # type: ignore[attr-defined, no-any-return]
    return tensor


def let_graphs_await(tensors: Iterable[torch.Tensor], work: dist.Work) -> None:
    """A compiled graph may be allowed to wait for a collective that was started outside it."""
    if torch._C._distributed_c10d._allow_inflight_collective_as_graph_input():
        for tensor in tensors:
            if not tensor.is_sparse:
                torch._C._distributed_c10d._register_work(tensor, work)
                known_to_graphs.setdefault(tensor.untyped_storage()._cdata, set()).add(work)


def take_back_from_graphs(tensors: Iterable[torch.Tensor], work: dist.Work) -> None:
    """Torch lets go of Python's works only by waiting for all those of a storage, so the last one does it."""
    for tensor in tensors:
        storage = 0 if tensor.is_sparse else tensor.untyped_storage()._cdata
        unawaited = known_to_graphs.get(storage, set())
        unawaited.discard(work)
        if not unawaited and known_to_graphs.pop(storage, None) is not None:
            torch.ops._c10d_functional.wait_tensor(tensor.detach())


def premul_factor(op: Any) -> Any:
    return op.__getstate__()[1]


def complex_behind(tensor: torch.Tensor) -> torch.Tensor:
    """Torch passes a real view of a complex tensor. New entries in a sparse view would not reach its base."""
    base = tensor._base
    return base if base is not None and base.is_complex() and tensor.shape == (*base.shape, 2) else tensor


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values, whether or not the tensor is coalesced."""
    return tensor._indices(), tensor._values()


def set_sparse_parts(tensor: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    """The indices are sorted and distinct. On 2.11 the public constructor warns, whatever it is told."""
    make = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors
    like = {"dtype": tensor.dtype, "layout": tensor.layout, "device": tensor.device, "is_coalesced": True}
    tensor.copy_(make(tensor.sparse_dim(), tensor.dense_dim(), tensor.shape, indices, values, **like))
