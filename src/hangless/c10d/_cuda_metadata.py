"""Describes a call on CUDA tensors for the ledger: its metadata, its digest and its sizes by rank.

Checking the arguments is left to NCCL's backend. Each collective has a function here that takes the group's
size and rank, the options, and then the call's own tensors; `_cuda_calls` counts those parameters. The hash
of a `ReduceOp` is its position in torch's enum, which is also its code in the ledger.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hangless.c10d._arguments import split_bytes
from hangless.engines._cpu import DTYPE_CODES
from hangless.engines._tracked import CallMetadata
from hangless.engines.multihost._plans import sizes_by_rank
from hangless.engines.nccl._call import CudaCallInfo
from hangless.record import _layout as layout
from hangless.record._agreement import Field, fields_on_nccl
from hangless.record._layout import NO_PEER

# A training loop makes the same few calls again and again.
_MAX_CACHED_CALLS = 4096


def flat(tensors: Any) -> Sequence[Tensor]:
    """The tensors in a tensor, a list of tensors or a list of lists."""
    if isinstance(tensors, Tensor):
        return (tensors,)
    if len(tensors) == 1 and isinstance(tensors[0], Tensor):
        return tensors  # type: ignore[no-any-return]
    return [tensor for part in tensors for tensor in flat(part)]


def _bytes(tensors: Any) -> int:
    return sum([tensor.nbytes for tensor in flat(tensors)])


def _contents(tensors: Any) -> tuple[torch.dtype, int]:
    """The first tensor's dtype, and the size of all the tensors in elements of that dtype."""
    tensors = flat(tensors)
    first = tensors[0]
    return first.dtype, first.numel() if len(tensors) == 1 else _bytes(tensors) // first.itemsize


def _metadata_of(
    kind: int, dtype: torch.dtype, count: int, op: int = 0, peer: int = NO_PEER, signature: int = 0
) -> CallMetadata:
    return CallMetadata(kind, DTYPE_CODES.get(dtype, 0), dtype.itemsize, op, count, peer, 0, signature)


def _metadata(kind: int, tensors: Any, peer: int = NO_PEER) -> CallMetadata:
    return _metadata_of(kind, *_contents(tensors), 0, peer)


def _digest(metadata: CallMetadata, nbytes: int = 0, blocks: tuple[int, ...] = ()) -> int:
    """One number that stands for all that must be equal on all ranks.

    Ledgers store these, so the way each is computed is part of their format.
    """
    fields = fields_on_nccl(layout.KINDS[metadata.kind])
    if not fields:
        return metadata.kind
    if Field.ELEMENTS in fields:
        return hash(metadata)  # Such a call records nothing that may differ between ranks.
    values = {
        Field.ROOT: metadata.peer,
        Field.DTYPE: metadata.dtype,
        Field.REDUCE_OP: metadata.reduce_op,
        Field.BYTES: nbytes,
        Field.SIGNATURE: blocks,
    }
    return hash((metadata.kind, *(values[field] for field in fields)))


_ALL_TO_ALL_DIGEST = _digest(CallMetadata(layout.ALL_TO_ALL))


def _blocks(size: int, by_rank: Any, own: Any) -> tuple[int, ...]:
    """The bytes of each rank's block, or of one if they are all alike.

    `by_rank` holds the blocks of all ranks, and `own` only this rank's.
    """
    if type(by_rank) is type(own) is Tensor:
        return (own.nbytes,)
    blocks = flat(by_rank)
    has_one_for_each_rank = len(blocks) == size and len(flat(own)) == 1
    if has_one_for_each_rank and len({block.nbytes for block in blocks}) > 1:
        return tuple([block.nbytes for block in blocks])
    return (_bytes(own),)


@functools.lru_cache(maxsize=_MAX_CACHED_CALLS)
def _all_reduce_of(dtype: torch.dtype, count: int, op: int) -> CudaCallInfo:
    metadata = _metadata_of(layout.ALL_REDUCE, dtype, count, op)
    return CudaCallInfo(metadata, _digest(metadata))


def all_reduce(size: int, rank: int, opts: Any, tensors: Any) -> CudaCallInfo:
    if type(tensors) is list and len(tensors) == 1:  # The usual case, without the calls below.
        return _all_reduce_of(tensors[0].dtype, tensors[0].numel(), hash(opts.reduceOp))
    return _all_reduce_of(*_contents(tensors), hash(opts.reduceOp))


@functools.lru_cache(maxsize=_MAX_CACHED_CALLS)
def _reduce_of(op: int, root: int, dtype: torch.dtype, count: int) -> CudaCallInfo:
    metadata = _metadata_of(layout.REDUCE, dtype, count, op, root)
    return CudaCallInfo(metadata, _digest(metadata))


def reduce(size: int, rank: int, opts: Any, tensors: Any) -> CudaCallInfo:
    return _reduce_of(hash(opts.reduceOp), opts.rootRank, *_contents(tensors))


@functools.lru_cache(maxsize=_MAX_CACHED_CALLS)
def _broadcast_of(root: int, dtype: torch.dtype, count: int) -> CudaCallInfo:
    metadata = _metadata_of(layout.BROADCAST, dtype, count, peer=root)
    return CudaCallInfo(metadata, _digest(metadata, count * dtype.itemsize))


def broadcast(size: int, rank: int, opts: Any, tensors: Any) -> CudaCallInfo:
    return _broadcast_of(opts.rootRank, *_contents(tensors))


@functools.lru_cache(maxsize=_MAX_CACHED_CALLS)
def _all_gather_of(size: int, blocks: tuple[int, ...], dtype: torch.dtype, count: int) -> CudaCallInfo:
    metadata = _metadata_of(layout.ALL_GATHER, dtype, count, signature=hash(blocks))
    return CudaCallInfo(
        metadata, _digest(metadata, blocks=blocks), lambda: ((), blocks * (size // len(blocks)))
    )


def all_gather(size: int, rank: int, opts: Any, outputs: Any, inputs: Any) -> CudaCallInfo:
    return _all_gather_of(size, _blocks(size, outputs, inputs), *_contents(inputs))


@functools.lru_cache(maxsize=_MAX_CACHED_CALLS)
def _reduce_scatter_of(
    size: int, blocks: tuple[int, ...], op: int, dtype: torch.dtype, count: int
) -> CudaCallInfo:
    metadata = _metadata_of(layout.REDUCE_SCATTER, dtype, count, op, signature=hash(blocks))
    return CudaCallInfo(
        metadata, _digest(metadata, blocks=blocks), lambda: (blocks * (size // len(blocks)), ())
    )


def reduce_scatter(size: int, rank: int, opts: Any, outputs: Any, inputs: Any) -> CudaCallInfo:
    return _reduce_scatter_of(size, _blocks(size, inputs, outputs), hash(opts.reduceOp), *_contents(outputs))


@functools.lru_cache(maxsize=_MAX_CACHED_CALLS)
def _rooted(
    kind: int, size: int, rank: int, root: int, length: int, dtype: torch.dtype, count: int
) -> CudaCallInfo:
    """A gather or scatter whose blocks all have `length` bytes, as NCCL requires."""
    metadata = _metadata_of(kind, dtype, count, peer=root)
    all_blocks = length * size if rank == root else 0
    lengths = (length, all_blocks) if kind == layout.GATHER else (all_blocks, length)
    return CudaCallInfo(
        metadata,
        _digest(metadata, length),
        lambda: sizes_by_rank(kind, rank, size, root, lengths, (None, None)),
    )


def gather(size: int, rank: int, opts: Any, outputs: Any, inputs: Any) -> CudaCallInfo:
    return _rooted(layout.GATHER, size, rank, opts.rootRank, _bytes(inputs), *_contents(inputs))


def scatter(size: int, rank: int, opts: Any, outputs: Any, inputs: Any) -> CudaCallInfo:
    return _rooted(layout.SCATTER, size, rank, opts.rootRank, _bytes(outputs), *_contents(outputs))


def all_to_all(size: int, rank: int, opts: Any, outputs: Any, inputs: Any) -> CudaCallInfo:
    sends = tuple([tensor.nbytes for tensor in flat(inputs)])
    receives = tuple([tensor.nbytes for tensor in flat(outputs)])
    return CudaCallInfo(_metadata(layout.ALL_TO_ALL, inputs), _ALL_TO_ALL_DIGEST, lambda: (sends, receives))


def all_to_all_single(
    size: int, rank: int, opts: Any, output: Tensor, input: Tensor, output_splits: Any, input_splits: Any
) -> CudaCallInfo:
    sends = split_bytes("all_to_all", "input", input, input_splits, size)
    receives = split_bytes("all_to_all", "output", output, output_splits, size)
    return CudaCallInfo(_metadata(layout.ALL_TO_ALL, input), _ALL_TO_ALL_DIGEST, lambda: (sends, receives))


def message(kind: int, tensors: Any, peer: int) -> CudaCallInfo:
    """A send or a receive. It has no digest, and no tag since NCCL has none."""
    return CudaCallInfo(_metadata(kind, tensors, peer=peer), 0)


BARRIER = CudaCallInfo(CallMetadata(layout.BARRIER), _digest(CallMetadata(layout.BARRIER)))
