"""Describes a tensor's memory to the native module, which reads and writes it in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from hangless._native import Piece, View

# With no memory behind it, a tensor's address is just its offset. Real ones are seldom this low.
LOW_ADDRESS = 2**36


def lacks_memory(tensor: Tensor) -> bool:
    return tensor.data_ptr() in (0, tensor.storage_offset() * tensor.itemsize)


def piece(tensor: Tensor, start: int = 0, length: int | None = None) -> Piece:
    """A range of the tensor's bytes, taken in logical order. All of them by default."""
    if length is None:
        length = tensor.nbytes
    if tensor.is_contiguous():
        return tensor.data_ptr() + start, length
    run = itemsize = tensor.itemsize
    dimensions = [
        (size, stride * itemsize)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if size > 1
    ]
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
    return piece(tensors[0]) if len(tensors) == 1 else [piece(tensor) for tensor in tensors]


def view_by_rank(tensors: Sequence[Tensor], ranks: int) -> View:
    """Each tensor holds an equal part for every rank. This puts each rank's parts side by side."""
    if len(tensors) == 1:
        return piece(tensors[0])
    lengths = [tensor.nbytes // ranks for tensor in tensors]
    return [
        piece(tensor, rank * length, length)
        for rank in range(ranks)
        for tensor, length in zip(tensors, lengths, strict=True)
    ]


def sizes(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([tensor.nbytes for tensor in tensors])
