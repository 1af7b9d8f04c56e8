"""A short way to the engine for the frequent calls on contiguous, real, dense CPU tensors.

Such a call needs no further check. Each public function returns the arguments of `MemoryComm.issue` that
follow the options, or None for any other form of the call, which must then be checked in full. Asking torch
about a tensor is much of what a small call costs, so each property is read only once.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist

from hangless import _native
from hangless._native import flat
from hangless.compat._runtime import dispatch_modes, is_profiling
from hangless.compat._world import UNSET_TIMEOUT
from hangless.engines._cpu import DTYPE_CODES
from hangless.record import _layout as layout

if TYPE_CHECKING:
    from hangless._native import CallSpec, View

# The spec, the input, the output, and what keeps their memory alive.
IssueArguments: TypeAlias = "tuple[CallSpec, View, View, object]"

_CODE_AND_ITEMSIZE = {
    dtype: (code, dtype.itemsize) for dtype, code in DTYPE_CODES.items() if not dtype.is_complex
}


def _copy_specs(kind: int) -> dict[object, CallSpec]:
    """The spec of a call that only copies, by dtype."""
    return {
        dtype: (kind, code, itemsize, 0, 1.0, layout.NO_PEER, 0, 0)
        for dtype, (code, itemsize) in _CODE_AND_ITEMSIZE.items()
    }


def _reduction_specs(kind: int) -> dict[tuple[object, int], CallSpec]:
    """The spec of a reduction, by dtype and code of the op. The hash of torch's `ReduceOp` is that code."""
    return {
        (dtype, op): (kind, code, itemsize, op, 1.0, layout.NO_PEER, 0, 0)
        for dtype, (code, itemsize) in _CODE_AND_ITEMSIZE.items()
        for op, name in enumerate(layout.REDUCE_OPS)
        if _native.can_reduce(code, op) and name != "premul_sum"  # Its factor differs from call to call.
    }


_ALL_REDUCE = _reduction_specs(layout.ALL_REDUCE)
_REDUCE_SCATTER = _reduction_specs(layout.REDUCE_SCATTER)
_ALL_GATHER = _copy_specs(layout.ALL_GATHER)
_ALL_TO_ALL = _copy_specs(layout.ALL_TO_ALL)

# The native module is not linked to torch, so it is handed the objects that it must recognise.
_native.learn(
    torch.Tensor,
    torch.strided,
    dist.AllreduceOptions,
    UNSET_TIMEOUT,
    _ALL_REDUCE,
    (dispatch_modes, is_profiling),
)


def all_reduce(tensor: Any, op: object) -> IssueArguments | None:
    memory = flat(tensor)
    if not memory:
        return None
    spec = _ALL_REDUCE.get((tensor.dtype, hash(op)))
    return (spec, memory, None, tensor) if spec else None


def _output_and_input(
    spec: CallSpec | None, output: Any, input: Any, output_parts: int, input_parts: int
) -> IssueArguments | None:
    """For a call with two tensors of one dtype, whose sizes must be as `output_parts` to `input_parts`."""
    if not spec:
        return None
    target = flat(output)
    if not target:
        return None
    source = flat(input)
    if not source or input.dtype is not output.dtype:
        return None
    sizes_fit = target[1] * input_parts == source[1] * output_parts
    return (spec, source, target, (output, input)) if sizes_fit else None


def all_gather(output: Any, input: Any, ranks: int) -> IssueArguments | None:
    """An all-gather into one tensor."""
    spec = _ALL_GATHER.get(getattr(input, "dtype", None))
    return _output_and_input(spec, output, input, ranks, 1)


def reduce_scatter(output: Any, input: Any, op: object, ranks: int) -> IssueArguments | None:
    """A reduce-scatter from one tensor."""
    spec = _REDUCE_SCATTER.get((getattr(input, "dtype", None), hash(op)))
    return _output_and_input(spec, output, input, 1, ranks)


def all_to_all(output: Any, input: Any, ranks: int) -> IssueArguments | None:
    """An all-to-all between two tensors that are split evenly."""
    spec = _ALL_TO_ALL.get(getattr(input, "dtype", None))
    arguments = _output_and_input(spec, output, input, 1, 1)
    if not arguments:
        return None
    shape = input.shape
    splits_evenly = shape and shape == output.shape and shape[0] % ranks == 0
    return arguments if splits_evenly else None


def one_way(
    kind: int, tensor: Any, peer: object, tag: object, ranks: int, sends: bool
) -> IssueArguments | None:
    """A broadcast, a send, or a receive from a given rank. With `sends`, the tensor is the input."""
    if type(peer) is not int or type(tag) is not int or not (0 <= peer < ranks and 0 <= tag < 2**63):
        return None
    memory = flat(tensor)
    if not memory:
        return None
    code_and_itemsize = _CODE_AND_ITEMSIZE.get(tensor.dtype)
    if not code_and_itemsize:
        return None
    spec = (kind, *code_and_itemsize, 0, 1.0, peer, tag, 0)
    return (spec, memory, None, tensor) if sends else (spec, None, memory, tensor)
