"""Describes a tensor's memory to the native module, which reads and writes it without a copy.

A piece is a range of one tensor's bytes in logical order, and a view is one piece or a list of them.
`_native.pyi` has the format. Neither keeps a tensor alive.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from hangless._native import Piece, View

# Only a tensor whose address is below this need be checked with `lacks_memory`. Real memory is seldom this
# low. csrc/torch_objects.c has the same constant.
LOW_ADDRESS = 2**36


def lacks_memory(tensor: Tensor) -> bool:
    """Whether the tensor has no storage behind it. Its address is then 0, or just its offset."""
    return tensor.data_ptr() in (0, tensor.storage_offset() * tensor.itemsize)


def piece(tensor: Tensor, start: int = 0, length: int | None = None) -> Piece:
    """A range of the tensor's bytes, taken in logical order. All of them by default."""
    if length is None:
        length = tensor.nbytes
    if tensor.is_contiguous():
        return tensor.data_ptr() + start, length
    itemsize = tensor.itemsize
    dimensions = [
        (size, stride * itemsize)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if size > 1
    ]
    # Inner dimensions without gaps are merged into one run of bytes, which is copied at once.
    run = itemsize
    while len(dimensions) > 1 and dimensions[-1][1] == run:
        run *= dimensions.pop()[0]
    return (
        tensor.data_ptr(),
        length,
        start,
        run,
        *(number for dimension in dimensions for number in dimension),
    )


def view(tensors: Sequence[Tensor]) -> View:
    """The bytes of all the tensors, one after another."""
    return piece(tensors[0]) if len(tensors) == 1 else [piece(tensor) for tensor in tensors]


def view_by_rank(tensors: Sequence[Tensor], ranks: int) -> View:
    """The bytes of tensors that each hold an equal part for every rank: rank 0's parts, then rank 1's..."""
    if len(tensors) == 1:
        return piece(tensors[0])
    lengths = [tensor.nbytes // ranks for tensor in tensors]
    return [
        piece(tensor, rank * length, length)
        for rank in range(ranks)
        for tensor, length in zip(tensors, lengths, strict=True)
    ]


def sizes(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """The size of each tensor in bytes."""
    return tuple([tensor.nbytes for tensor in tensors])
