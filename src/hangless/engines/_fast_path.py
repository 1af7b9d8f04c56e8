"""The usual forms of the frequent calls, which need no further check: contiguous, real, dense CPU tensors.

Each function gives the arguments of `MemoryComm.issue`, or None for any other form. Asking torch about a
tensor is much of what a small call costs, so each thing is asked once.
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

IssueArguments: TypeAlias = "tuple[CallSpec, View, View, object]"

_TYPES = {dtype: (code, dtype.itemsize) for dtype, code in DTYPE_CODES.items() if not dtype.is_complex}


def _copies(kind: int) -> dict[object, CallSpec]:
    return {dtype: (kind, *codes, 0, 1.0, layout.NO_PEER, 0, 0) for dtype, codes in _TYPES.items()}


def _reductions(kind: int) -> dict[tuple[object, int], CallSpec]:
    return {
        (dtype, op): (kind, *codes, op, 1.0, layout.NO_PEER, 0, 0)
        for dtype, codes in _TYPES.items()
        for op, name in enumerate(layout.REDUCE_OPS)
        if _native.can_reduce(codes[0], op) and name != "premul_sum"
    }


_ALL_REDUCE, _REDUCE_SCATTER = _reductions(layout.ALL_REDUCE), _reductions(layout.REDUCE_SCATTER)
_ALL_GATHER, _ALL_TO_ALL = _copies(layout.ALL_GATHER), _copies(layout.ALL_TO_ALL)
_native.learn(
    torch.Tensor,
    torch.strided,
    dist.AllreduceOptions,
    UNSET_TIMEOUT,
    _ALL_REDUCE,
    (dispatch_modes, is_profiling),
)


def all_reduce(tensor: Any, op: object) -> IssueArguments | None:
    if (memory := flat(tensor)) and (spec := _ALL_REDUCE.get((tensor.dtype, hash(op)))):
        return spec, memory, None, tensor
    return None


def _pair(
    spec: CallSpec | None, output: Any, input: Any, output_parts: int, input_parts: int
) -> IssueArguments | None:
    if spec and (target := flat(output)) and (source := flat(input)) and input.dtype is output.dtype:
        fit = target[1] * input_parts == source[1] * output_parts
        return (spec, source, target, (output, input)) if fit else None
    return None


def all_gather(output: Any, input: Any, ranks: int) -> IssueArguments | None:
    return _pair(_ALL_GATHER.get(getattr(input, "dtype", None)), output, input, ranks, 1)


def reduce_scatter(output: Any, input: Any, op: object, ranks: int) -> IssueArguments | None:
    return _pair(_REDUCE_SCATTER.get((getattr(input, "dtype", None), hash(op))), output, input, 1, ranks)


def all_to_all(output: Any, input: Any, ranks: int) -> IssueArguments | None:
    """With even splits."""
    plain = _pair(_ALL_TO_ALL.get(getattr(input, "dtype", None)), output, input, 1, 1)
    if plain and (shape := input.shape) and shape == output.shape and not shape[0] % ranks:
        return plain
    return None


def one_way(
    kind: int, tensor: Any, peer: object, tag: object, ranks: int, sends: bool
) -> IssueArguments | None:
    """A broadcast, a send, or a receive from a given rank."""
    if type(peer) is not int or type(tag) is not int or not (0 <= peer < ranks and 0 <= tag < 2**63):
        return None
    if (memory := flat(tensor)) and (codes := _TYPES.get(tensor.dtype)):
        spec = (kind, *codes, 0, 1.0, peer, tag, 0)
        return (spec, memory, None, tensor) if sends else (spec, None, memory, tensor)
    return None
