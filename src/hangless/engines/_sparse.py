"""A sparse all-reduce gathers every rank's entries, and each rank then adds them in the same order."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from hangless.compat._runtime import sparse_parts

_ALIGNMENT = 16


def _bytes_of(tensor: Tensor) -> list[Tensor]:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return [flat.view(torch.uint8), torch.zeros(-flat.nbytes % _ALIGNMENT, dtype=torch.uint8)]


def pack(tensor: Tensor, weight: float) -> Tensor:
    """The number of entries, their indices and their values."""
    indices, values = sparse_parts(tensor.detach().coalesce())
    parts = torch.tensor([len(values)]), indices, values if weight == 1 else values * weight
    return torch.cat([piece for part in parts for piece in _bytes_of(part)])


def unpack_into(tensor: Tensor, packed: bytearray, ranks: int, average: bool) -> None:
    data, at = torch.frombuffer(packed, dtype=torch.uint8), 0

    def take(dtype: torch.dtype, *shape: int) -> Tensor:
        nonlocal at
        start, length = at, math.prod(shape) * dtype.itemsize
        at += length + -length % _ALIGNMENT
        return data[start : start + length].view(dtype).view(shape)

    indices, values = [], []
    for _ in range(ranks):
        entries = int(take(torch.int64, 1))
        indices.append(take(torch.int64, tensor.sparse_dim(), entries))
        values.append(take(tensor.dtype, entries, *tensor.shape[tensor.sparse_dim() :]))
    wide = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype
    with torch.no_grad(), torch.sparse.check_sparse_tensor_invariants(False):
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values).to(wide), tensor.shape
        ).coalesce()
        if average:
            exact = total.is_floating_point() or total.is_complex()
            sparse_parts(total)[1].div_(ranks, rounding_mode=None if exact else "trunc")
        tensor.copy_(total.to(tensor.dtype))
