"""What a call on CUDA tensors is recorded as. Checking its arguments is left to NCCL's backend.

Each function takes the group's size and rank, the options, and then the call's own tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hangless.c10d._arguments import split_bytes
from hangless.engines._cpu import DTYPE_CODES
from hangless.engines._plans import sizes_by_rank
from hangless.engines._streams import Described
from hangless.engines._wrapping import Facts
from hangless.record import _layout as layout
from hangless.record._layout import NO_PEER


def flat(tensors: Any) -> Sequence[Tensor]:
    if isinstance(tensors, Tensor):
        return (tensors,)
    if len(tensors) == 1 and isinstance(tensors[0], Tensor):
        return tensors  # type: ignore[no-any-return]
    return [tensor for part in tensors for tensor in flat(part)]


def _bytes(tensors: Any) -> int:
    if isinstance(tensors, Tensor):
        return tensors.nbytes
    return sum([tensor.nbytes for tensor in flat(tensors)])


def _facts(kind: int, tensors: Any, op: int = 0, peer: int = NO_PEER, signature: int = 0) -> Facts:
    tensors = flat(tensors)
    first = tensors[0]
    count = first.numel() if len(tensors) == 1 else _bytes(tensors) // first.itemsize
    return Facts(kind, DTYPE_CODES.get(first.dtype, 0), first.itemsize, op, count, peer, 0, signature)


def _blocks(size: int, by_rank: Any, own: Any) -> tuple[int, ...]:
    """The bytes of each rank's block, or of one if they are all alike."""
    blocks = () if isinstance(by_rank, Tensor) else flat(by_rank)
    if len(blocks) == size and len(flat(own)) == 1 and len({block.nbytes for block in blocks}) > 1:
        return tuple([block.nbytes for block in blocks])
    return (_bytes(own),)


@functools.lru_cache(maxsize=4096)
def _all_reduce_of(dtype: torch.dtype, count: int, op: int) -> Described:
    facts = Facts(layout.ALL_REDUCE, DTYPE_CODES.get(dtype, 0), dtype.itemsize, op, count)
    return Described(facts, hash(facts))


def all_reduce(size: int, rank: int, opts: Any, tensors: Any) -> Described:
    if type(tensors) is list and len(tensors) == 1:
        return _all_reduce_of(tensors[0].dtype, tensors[0].numel(), hash(opts.reduceOp))
    facts = _facts(layout.ALL_REDUCE, tensors, hash(opts.reduceOp))
    return Described(facts, hash(facts))


def reduce(size: int, rank: int, opts: Any, tensors: Any) -> Described:
    facts = _facts(layout.REDUCE, tensors, hash(opts.reduceOp), opts.rootRank)
    return Described(facts, hash(facts))


def broadcast(size: int, rank: int, opts: Any, tensors: Any) -> Described:
    facts = _facts(layout.BROADCAST, tensors, peer=opts.rootRank)
    return Described(facts, hash((facts.kind, facts.peer, facts.elements * facts.itemsize)))


def all_gather(size: int, rank: int, opts: Any, outputs: Any, inputs: Any) -> Described:
    blocks = _blocks(size, outputs, inputs)
    facts = _facts(layout.ALL_GATHER, inputs, signature=hash(blocks))
    return Described(facts, hash((facts.kind, blocks)), lambda: ((), blocks * (size // len(blocks))))


def reduce_scatter(size: int, rank: int, opts: Any, outputs: Any, inputs: Any) -> Described:
    blocks = _blocks(size, inputs, outputs)
    facts = _facts(layout.REDUCE_SCATTER, outputs, hash(opts.reduceOp), signature=hash(blocks))
    agreed = hash((facts.kind, facts.dtype, facts.reduce_op, blocks))
    return Described(facts, agreed, lambda: (blocks * (size // len(blocks)), ()))


def _rooted(kind: int, size: int, rank: int, root: int, own: Any) -> Described:
    """NCCL takes only blocks of one size."""
    length = _bytes(own)
    lengths = (length, length * size * (rank == root))
    lengths = lengths if kind == layout.GATHER else lengths[::-1]
    return Described(
        _facts(kind, own, peer=root),
        hash((kind, root, length)),
        lambda: sizes_by_rank(kind, rank, size, root, lengths, (None, None)),
    )


def gather(size: int, rank: int, opts: Any, outputs: Any, inputs: Any) -> Described:
    return _rooted(layout.GATHER, size, rank, opts.rootRank, inputs)


def scatter(size: int, rank: int, opts: Any, outputs: Any, inputs: Any) -> Described:
    return _rooted(layout.SCATTER, size, rank, opts.rootRank, outputs)


def all_to_all(size: int, rank: int, opts: Any, outputs: Any, inputs: Any) -> Described:
    sizes = tuple([t.nbytes for t in flat(inputs)]), tuple([t.nbytes for t in flat(outputs)])
    return Described(_facts(layout.ALL_TO_ALL, inputs), layout.ALL_TO_ALL, lambda: sizes)


def all_to_all_single(
    size: int, rank: int, opts: Any, output: Tensor, input: Tensor, output_splits: Any, input_splits: Any
) -> Described:
    sends = split_bytes("all_to_all", "input", input, input_splits, size)
    receives = split_bytes("all_to_all", "output", output, output_splits, size)
    return Described(_facts(layout.ALL_TO_ALL, input), layout.ALL_TO_ALL, lambda: (sends, receives))


def message(kind: int, tensors: Any, peer: int) -> Described:
    """NCCL has no tags."""
    return Described(_facts(kind, tensors, peer=peer), 0)


BARRIER = Described(Facts(layout.BARRIER), layout.BARRIER)
