"""Turns calls on checked CPU tensors into calls on memory, for one host or several."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor

from hangless.engines._interface import MemoryComm, Op
from hangless.engines._views import piece, sizes, view, view_by_rank
from hangless.record import _layout as layout
from hangless.record._snapshot import Arguments

if TYPE_CHECKING:
    from hangless._native import CallOptions, Sizes, View

# The code of the reduce op, and this rank's factor.
Reduction: TypeAlias = tuple[int, float]

DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(layout.DTYPES) if name}
_NO_REDUCTION = (0, 1.0)


class _KeptWithText(NamedTuple):
    """What a call keeps when its signature stands for a text."""

    text: str
    tensor: Tensor | None


def _signature(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


class CpuEngine:
    def __init__(self, comm: MemoryComm, rank: int, size: int) -> None:
        self.comm, self._rank, self._size = comm, rank, size

    @staticmethod
    def arguments(op: Op) -> Arguments:
        if isinstance(op.kept, _KeptWithText):
            return Arguments(text=op.kept.text)
        sends, receives = op.sizes()
        if op.kind == layout.GATHER:
            sends = tuple(size * (rank == op.peer) for rank, size in enumerate(sends))
        return Arguments(sends, receives)

    def _issue(
        self,
        options: CallOptions,
        kind: int,
        like: Tensor | None,
        input: View,
        output: View,
        kept: object,
        *,
        peer: int = layout.NO_PEER,
        tag: int = 0,
        reduction: Reduction = _NO_REDUCTION,
        signature: int = 0,
        send_sizes: Sizes = None,
        receive_sizes: Sizes = None,
    ) -> Op:
        dtype, itemsize = (0, 1) if like is None else (DTYPE_CODES.get(like.dtype, 0), like.itemsize)
        spec = kind, dtype, itemsize, *reduction, peer, tag, signature
        return self.comm.issue(options, spec, input, output, kept, send_sizes, receive_sizes)

    def barrier(self, options: CallOptions) -> Op:
        return self._issue(options, layout.BARRIER, None, None, None, ())

    def agree_on_split(self, options: CallOptions, text: str) -> Op:
        return self._issue(
            options, layout.SPLIT, None, None, None, _KeptWithText(text, None), signature=_signature(text)
        )

    def broadcast(self, options: CallOptions, tensor: Tensor, root: int) -> Op:
        input, output = (piece(tensor), None) if root == self._rank else (None, piece(tensor))
        return self._issue(options, layout.BROADCAST, tensor, input, output, tensor, peer=root)

    def all_reduce(self, options: CallOptions, tensors: Sequence[Tensor], reduction: Reduction) -> Op:
        return self._issue(
            options, layout.ALL_REDUCE, tensors[0], view(tensors), None, tensors, reduction=reduction
        )

    def reduce(self, options: CallOptions, tensor: Tensor, root: int, reduction: Reduction) -> Op:
        return self._issue(
            options, layout.REDUCE, tensor, piece(tensor), None, tensor, peer=root, reduction=reduction
        )

    def gather_sparse(self, options: CallOptions, tensor: Tensor, packed: Tensor, reduction: Reduction) -> Op:
        text = f"dense shape {list(tensor.shape)}, {tensor.sparse_dim()} sparse"
        kept, signature = _KeptWithText(text, packed), _signature(text)
        return self._issue(
            options,
            layout.SPARSE_ALL_REDUCE,
            tensor,
            piece(packed),
            None,
            kept,
            reduction=reduction,
            signature=signature,
        )

    def all_gather(
        self, options: CallOptions, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> Op:
        """`outputs` has a list for each rank."""
        flat = [tensor for tensors in outputs for tensor in tensors]
        expected = tuple([sum(sizes(tensors)) for tensors in outputs])
        kept = flat, inputs
        return self._issue(
            options, layout.ALL_GATHER, inputs[0], view(inputs), view(flat), kept, receive_sizes=expected
        )

    def all_gather_into(
        self, options: CallOptions, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Op:
        output = view_by_rank(outputs, self._size)
        return self._issue(options, layout.ALL_GATHER, inputs[0], view(inputs), output, (outputs, inputs))

    def gather(self, options: CallOptions, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Op:
        """On the root, `outputs` is a tensor for each rank or one for all."""
        expected = sizes(outputs) if len(outputs) > 1 else None
        kept = outputs, tensor
        return self._issue(
            options,
            layout.GATHER,
            tensor,
            piece(tensor),
            view(outputs),
            kept,
            peer=root,
            receive_sizes=expected,
        )

    def scatter(self, options: CallOptions, tensor: Tensor, inputs: Sequence[Tensor], root: int) -> Op:
        kept, sent = (tensor, inputs), sizes(inputs) or None
        return self._issue(
            options, layout.SCATTER, tensor, view(inputs), piece(tensor), kept, peer=root, send_sizes=sent
        )

    def reduce_scatter(
        self, options: CallOptions, output: Tensor, inputs: Sequence[Tensor], reduction: Reduction
    ) -> Op:
        kept, sent = (output, inputs), sizes(inputs)
        return self._issue(
            options,
            layout.REDUCE_SCATTER,
            output,
            view(inputs),
            piece(output),
            kept,
            reduction=reduction,
            send_sizes=sent,
        )

    def reduce_scatter_from(
        self, options: CallOptions, outputs: Sequence[Tensor], inputs: Sequence[Tensor], reduction: Reduction
    ) -> Op:
        input, kept = view_by_rank(inputs, self._size), (outputs, inputs)
        return self._issue(
            options, layout.REDUCE_SCATTER, outputs[0], input, view(outputs), kept, reduction=reduction
        )

    def all_to_all(
        self,
        options: CallOptions,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        send_sizes: tuple[int, ...],
        receive_sizes: tuple[int, ...],
    ) -> Op:
        views, kept = (view(inputs), view(outputs)), (outputs, inputs)
        return self._issue(
            options,
            layout.ALL_TO_ALL,
            inputs[0],
            *views,
            kept,
            send_sizes=send_sizes,
            receive_sizes=receive_sizes,
        )

    def send(self, options: CallOptions, tensor: Tensor, peer: int, tag: int) -> Op:
        return self._issue(options, layout.SEND, tensor, piece(tensor), None, tensor, peer=peer, tag=tag)

    def recv(self, options: CallOptions, tensor: Tensor, peer: int, tag: int) -> Op:
        return self._issue(options, layout.RECV, tensor, None, piece(tensor), tensor, peer=peer, tag=tag)
