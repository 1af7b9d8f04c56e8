"""A sparse all-reduce gathers every rank's entries, and each rank then adds them in rank order."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hangless.compat._runtime import set_sparse_parts, sparse_parts

_ALIGNMENT = 16


@contextlib.contextmanager
def _modes_for(tensor: Tensor) -> Iterator[None]:
    """The thread that is here may be in any mode, and need not be the one that made the tensor."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad(), torch.device("cpu"):
        yield


def _bytes_of(tensor: Tensor) -> list[Tensor]:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return [flat.view(torch.uint8), torch.zeros(-flat.nbytes % _ALIGNMENT, dtype=torch.uint8)]


def pack(tensor: Tensor, weight: float) -> Tensor:
    """The number of entries, their factor, their indices and their values."""
    with _modes_for(tensor):
        indices, values = sparse_parts(tensor.coalesce())
        parts = torch.tensor([len(values)]), torch.tensor([weight], dtype=torch.float64), indices, values
        return torch.cat([piece for part in parts for piece in _bytes_of(part)])


def _unpack(like: Tensor, packed: bytearray, ranks: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each rank's indices, and its weighted values in the type to add them in."""
    data, at = torch.frombuffer(packed, dtype=torch.uint8), 0

    def take(dtype: torch.dtype, *shape: int) -> Tensor:
        nonlocal at
        start, length = at, math.prod(shape) * dtype.itemsize
        at += length + -length % _ALIGNMENT
        return data[start : start + length].view(dtype).view(shape)

    wide = torch.promote_types(like.dtype, torch.float32 if _divides_exactly(like) else torch.int64)
    for _ in range(ranks):
        entries, weight = int(take(torch.int64, 1)), float(take(torch.float64, 1))
        indices = take(torch.int64, like.sparse_dim(), entries)
        values = take(like.dtype, entries, *like.shape[like.sparse_dim() :]).to(wide)
        yield indices, values if weight == 1 else values * weight


def _divides_exactly(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _union(indices: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The distinct indices in order, and where among them each given one is."""
    keys = indices.new_zeros(indices.shape[1])
    for row, size in zip(indices, shape, strict=False):
        keys = keys * size + row
    distinct, positions = keys.unique(return_inverse=True)
    return indices.new_empty(len(indices), len(distinct)).index_copy_(1, positions, indices), positions


def unpack_into(tensor: Tensor, packed: bytearray, ranks: int, average: bool) -> None:
    with _modes_for(tensor):
        indices, values = zip(*_unpack(tensor, packed, ranks), strict=True)
        union, positions = _union(torch.cat(indices, 1), tensor.shape)
        total = values[0].new_zeros(union.shape[1], *values[0].shape[1:])
        # Not coalesce(), which adds equal indices in no set order.
        for where, part in zip(positions.split([len(part) for part in values]), values, strict=True):
            total.index_add_(0, where, part)
        if average:
            total.div_(ranks, rounding_mode=None if _divides_exactly(total) else "trunc")
        set_sparse_parts(tensor, union, total.to(tensor.dtype))
