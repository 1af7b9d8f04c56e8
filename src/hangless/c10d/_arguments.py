"""Checks a call's arguments before anything is sent.

Each error names the call and the argument, which the functions here take as `call` and `name`. Most return
the argument in the form that the engine wants.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from hangless import _native
from hangless.compat._runtime import premul_factor, unwrap
from hangless.compat._world import OPTION_TYPES, UNSET_TIMEOUT
from hangless.engines._cpu import DTYPE_CODES, Reduction
from hangless.engines._views import LOW_ADDRESS, lacks_memory
from hangless.rank._errors import ArgumentError
from hangless.record import _layout as layout

_STRIDED = torch.strided
_PREMUL_SUM = layout.REDUCE_OPS.index("premul_sum")
# The reduction for each dtype and op that go together, made ahead so that a call only looks it up.
_REDUCIBLE = {
    (dtype, op): (op, 1.0)
    for dtype, code in DTYPE_CODES.items()
    for op in range(len(layout.REDUCE_OPS))
    if _native.can_reduce(code, op)
}


def argument_error(call: str, problem: str) -> ArgumentError:
    return ArgumentError(f"hangless: {call}: {problem}")


class LooseOptions(NamedTuple):
    """Replaces torch's options where a method got loose arguments, as in `group.reduce(tensor, 0, op)`."""

    rootRank: Any = 0
    reduceOp: Any = ReduceOp.SUM
    timeout: timedelta = UNSET_TIMEOUT
    asyncOp: bool = True


ASYNC = LooseOptions()
"""The options of every send and receive, for which torch passes none."""
# The loose arguments that follow a call's tensors, in order. Any other call takes only a timeout.
_LOOSE_NAMES = {
    **dict.fromkeys(("broadcast", "gather", "scatter"), ("root", "timeout")),
    **dict.fromkeys(("all_reduce", "reduce_scatter"), ("op", "timeout")),
    "reduce": ("root", "op", "timeout"),
}


def options_of(call: str, opts: Any, more: Sequence[Any], named: dict[str, Any]) -> Any:
    """A call's options object: torch's own, or one made from loose arguments."""
    return opts if type(opts) in OPTION_TYPES else loose_options(call, (opts, *more), named)


def loose_options(call: str, values: Sequence[Any], named: dict[str, Any]) -> LooseOptions:
    """The options that these positional and named arguments amount to."""
    names = _LOOSE_NAMES.get(call, ("timeout",))
    if len(values) > len(names):
        raise TypeError(f"hangless: {call}: too many arguments; after the tensors come {', '.join(names)}")
    given = {name: value for name, value in zip(names, values, strict=False) if value is not None}
    unknown = named.keys() - names
    repeated = named.keys() & given
    if unexpected := unknown | repeated:
        raise TypeError(f"hangless: {call}: unexpected argument {min(unexpected)!r}")
    given |= named
    op = given.get("op", ReduceOp.SUM)
    timeout = given.get("timeout")
    if not isinstance(op, ReduceOp):
        raise TypeError(f"hangless: {call}: op must be a ReduceOp, not {op!r}")
    if not isinstance(timeout, timedelta | None):
        raise TypeError(f"hangless: {call}: timeout must be a timedelta, not {timeout!r}")
    return LooseOptions(given.get("root", 0), op, UNSET_TIMEOUT if timeout is None else timeout)


def dense_tensor(call: str, name: str, tensor: Any, written: bool = True) -> Tensor:
    """Checks that the engine can use a tensor's memory. `written` says whether the call writes to it."""
    if type(tensor) is not Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"hangless: {call}: {name} must be a tensor, not {type(tensor).__name__}")
        tensor = unwrap(tensor)
    if not tensor.is_cpu:
        raise argument_error(
            call,
            f"{name} is on device {tensor.device}; all must be on the CPU, or all on one GPU",
        )
    if tensor.layout is not _STRIDED or tensor.is_nested:
        raise argument_error(
            call, f"{name} is sparse or nested ({tensor.layout}); only all_reduce takes a sparse COO tensor"
        )
    # The address comes first, because it is the cheapest test and rules out every ordinary tensor.
    if tensor.data_ptr() < LOW_ADDRESS and tensor.numel() and lacks_memory(tensor):
        raise _no_memory_error(call, name, tensor)
    if tensor.is_conj() or tensor.is_neg():
        if written:
            raise argument_error(
                call,
                f"{name} is a lazily conjugated or negated view; pass {name}.resolve_conj().resolve_neg()",
            )
        tensor = tensor.resolve_conj().resolve_neg()
    if written and not tensor.is_contiguous() and _overlaps_itself(tensor):
        raise argument_error(
            call, f"{name} is written to, but its elements share memory, as after expand(); pass a clone"
        )
    return tensor  # type: ignore[no-any-return]


def _no_memory_error(call: str, name: str, tensor: Tensor) -> ArgumentError:
    if tensor.untyped_storage().nbytes():
        kind = type(tensor).__name__
        return argument_error(
            call, f"{name} is a {kind} with no memory of its own; pass a plain, local tensor"
        )
    return argument_error(call, f"{name} has elements, but its storage has been freed")


def _overlaps_itself(tensor: Tensor) -> bool:
    """Whether two of the tensor's elements may have the same address, judging by its strides."""
    extent = 1  # The span, in elements, of the dimensions with smaller strides.
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def single_item(call: str, name: str, items: Any) -> Any:
    """A call's one tensor, out of the list in which torch wraps it."""
    if not isinstance(items, (list, tuple)):
        return items
    if len(items) != 1:
        raise argument_error(call, f"{name} must hold one tensor, not {len(items)}")
    return items[0]


def dense_tensors(
    call: str, name: str, tensors: Any, count: int | None, written: bool = True
) -> list[Tensor]:
    """Checks a list of tensors, each as `dense_tensor` does.

    With a `count`, the list has one tensor for each of that many ranks, and may come wrapped in another.
    """
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"hangless: {call}: {name} must be a list of tensors, not {type(tensors).__name__}")
    if count is not None and len(tensors) == 1 and isinstance(tensors[0], list | tuple):
        tensors = tensors[0]
    if count is not None and len(tensors) != count:
        raise argument_error(
            call, f"{name} must hold one tensor for each of the {count} ranks, not {len(tensors)}"
        )
    if not tensors:
        raise argument_error(call, f"{name} is an empty list")
    return [dense_tensor(call, f"{name}[{index}]", tensor, written) for index, tensor in enumerate(tensors)]


def same_dtype(call: str, name: str, tensors: Sequence[Tensor], like: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise argument_error(
                call, f"{name} has dtype {tensor.dtype}, but the other tensor has {like.dtype}"
            )


def matching_size(call: str, name: str, whole: Tensor, parts: int, part_name: str, part: Tensor) -> None:
    """Checks that `whole` has the dtype of `part`, and `parts` times as many elements."""
    same_dtype(call, name, [whole], part)
    if whole.numel() != parts * part.numel():
        expected = f"{parts} ranks times the {part.numel()}" if parts > 1 else f"the {part.numel()}"
        raise argument_error(
            call, f"{name} has {whole.numel()} elements, but its size must be {expected} of {part_name}"
        )


def valid_rank(call: str, name: str, rank: Any, size: int) -> int:
    if not isinstance(rank, (int, numbers.Integral)) or not 0 <= int(rank) < size:
        raise argument_error(call, f"invalid {name} rank {rank!r}: the group's ranks are 0 to {size - 1}")
    return int(rank)


def valid_tag(call: str, tag: Any) -> int:
    if not isinstance(tag, (int, numbers.Integral)) or not 0 <= int(tag) < 2**63:
        raise argument_error(call, f"the tag must be a whole number, 0 or more, not {tag!r}")
    return int(tag)


def reduction(call: str, op: Any, dtype: torch.dtype) -> Reduction:
    """Checks that `op` applies to `dtype`. Returns its code, and the factor for this rank's values."""
    code = hash(op)  # A ReduceOp hashes to its number, and this is the fastest way to get that.
    found = _REDUCIBLE.get((dtype, code))
    if found is None:
        name = layout.REDUCE_OPS[code].upper() if 0 <= code < len(layout.REDUCE_OPS) else code
        raise argument_error(call, f"op ReduceOp.{name} has no meaning for dtype {dtype}")
    if code != _PREMUL_SUM:
        return found
    factor = premul_factor(op) if type(op) is ReduceOp else None
    is_unfit_tensor = isinstance(factor, Tensor) and (factor.numel() != 1 or factor.is_complex())
    if factor is None or is_unfit_tensor:
        raise argument_error(call, "op ReduceOp.PREMUL_SUM needs one real number as its factor")
    return code, float(factor)


def split_bytes(
    call: str, name: str, tensor: Tensor, splits: Sequence[int] | None, ranks: int
) -> tuple[int, ...]:
    """The bytes for each rank, when the first dimension is cut as `splits` says, or evenly."""
    if tensor.dim() == 0:
        raise argument_error(call, f"{name} has no dimension to split")
    rows = int(tensor.shape[0])  # Under jit.trace, a size is a tensor.
    if splits is None or len(splits) == 0:
        if rows % ranks:
            raise argument_error(
                call, f"the first dimension of {name}, {rows}, does not divide equally among {ranks} ranks"
            )
        splits = [rows // ranks] * ranks
    try:
        splits = [operator.index(split) for split in splits]
    except TypeError:
        raise TypeError(f"hangless: {call}: {name}_split_sizes must be whole numbers, not {splits}") from None
    if len(splits) != ranks or min(splits) < 0 or sum(splits) != rows:
        raise argument_error(
            call,
            f"{name}_split_sizes is {splits}, but must be {ranks} sizes, none negative, "
            f"that add up to the first dimension of {name}, {rows}",
        )
    row_bytes = tensor.nbytes // rows if rows else 0
    return tuple([split * row_bytes for split in splits])
