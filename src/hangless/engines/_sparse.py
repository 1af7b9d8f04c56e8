"""The two local halves of a sparse all-reduce.

1. `pack` turns a rank's entries into bytes.
2. The engine gathers all ranks' bytes on every rank, so each rank receives every other rank's entries.
3. `unpack_into` adds them in rank order, which gives the same bits on all ranks.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hangless.compat._runtime import set_sparse_parts, sparse_parts

# Each packed field is padded to a multiple of this, so that the next can be viewed as any dtype.
_ALIGNMENT = 16


@contextlib.contextmanager
def _modes_for(tensor: Tensor) -> Iterator[None]:
    """Sets the modes in which the tensor can be changed, whichever modes this thread happens to be in."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad(), torch.device("cpu"):
        yield


def _padded_bytes(tensor: Tensor) -> list[Tensor]:
    """The tensor's bytes, and the padding that follows them."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return [flat.view(torch.uint8), torch.zeros(-flat.nbytes % _ALIGNMENT, dtype=torch.uint8)]


def pack(tensor: Tensor, weight: float) -> Tensor:
    """The tensor as bytes: the number of its entries, this rank's factor, the indices and the values."""
    with _modes_for(tensor):
        indices, values = sparse_parts(tensor.coalesce())
        fields = torch.tensor([len(values)]), torch.tensor([weight], dtype=torch.float64), indices, values
        return torch.cat([piece for field in fields for piece in _padded_bytes(field)])


def _unpack(like: Tensor, packed: bytearray, ranks: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each rank's indices, and its weighted values in the dtype that they are added in."""
    data = torch.frombuffer(packed, dtype=torch.uint8)
    offset = 0

    def next_field(dtype: torch.dtype, *shape: int) -> Tensor:
        nonlocal offset
        start = offset
        length = math.prod(shape) * dtype.itemsize
        offset += length + -length % _ALIGNMENT
        return data[start : start + length].view(dtype).view(shape)

    wide_dtype = torch.promote_types(like.dtype, torch.float32 if _has_fractions(like) else torch.int64)
    for _ in range(ranks):
        entries = int(next_field(torch.int64, 1))
        weight = float(next_field(torch.float64, 1))
        indices = next_field(torch.int64, like.sparse_dim(), entries)
        values = next_field(like.dtype, entries, *like.shape[like.sparse_dim() :]).to(wide_dtype)
        yield indices, values if weight == 1 else values * weight


def _has_fractions(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _union(indices: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The distinct indices in order, and the position among them of each given one."""
    keys = indices.new_zeros(indices.shape[1])
    for row, size in zip(indices, shape, strict=False):
        keys = keys * size + row
    distinct, positions = keys.unique(return_inverse=True)
    return indices.new_empty(len(indices), len(distinct)).index_copy_(1, positions, indices), positions


def unpack_into(tensor: Tensor, packed: bytearray, ranks: int, average: bool) -> None:
    """Replaces the tensor's entries with the sum or the average of what all ranks have packed."""
    with _modes_for(tensor):
        indices, values = zip(*_unpack(tensor, packed, ranks), strict=True)
        union, positions = _union(torch.cat(indices, 1), tensor.shape)
        total = values[0].new_zeros(union.shape[1], *values[0].shape[1:])
        # One rank after another. coalesce() would add equal indices in no fixed order.
        positions_by_rank = positions.split([len(part) for part in values])
        for where, part in zip(positions_by_rank, values, strict=True):
            total.index_add_(0, where, part)
        if average:
            total.div_(ranks, rounding_mode=None if _has_fractions(total) else "trunc")
        set_sparse_parts(tensor, union, total.to(tensor.dtype))
