"""Turns calls on CPU tensors into calls on memory, for a communicator on one host or on several."""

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

# The code of the reduce op, and the factor by which this rank's input is multiplied.
Reduction: TypeAlias = tuple[int, float]

# The number that stands for each of torch's dtypes in the ledger and in the native module.
DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(layout.DTYPES) if name}
_NO_REDUCTION = (0, 1.0)


class _KeptWithText(NamedTuple):
    """The `kept` of a call whose signature is the hash of a text. A mismatch shows that text."""

    text: str
    tensor: Tensor | None


def _signature(text: str) -> int:
    """A 64-bit hash that, unlike `hash`, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


class CpuEngine:
    """Has a method for each kind of call. The caller has checked the tensors."""

    def __init__(self, comm: MemoryComm, rank: int, size: int) -> None:
        self.comm = comm
        self._rank = rank
        self._size = size

    @staticmethod
    def arguments(op: Op) -> Arguments:
        """What the diagnosis needs to know of a pending call's arguments, beyond what its record holds."""
        if isinstance(op.kept, _KeptWithText):
            return Arguments(text=op.kept.text)
        sends, receives = op.sizes()
        if op.kind == layout.GATHER:  # Shared memory offers the input to all ranks, but only the root reads.
            sends = tuple(size if rank == op.peer else 0 for rank, size in enumerate(sends))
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
        """Issues a call with the dtype of `like`. `kept` must hold every tensor that the views point into."""
        dtype = 0 if like is None else DTYPE_CODES.get(like.dtype, 0)
        itemsize = 1 if like is None else like.itemsize
        spec = kind, dtype, itemsize, *reduction, peer, tag, signature
        return self.comm.issue(options, spec, input, output, kept, send_sizes, receive_sizes)

    def barrier(self, options: CallOptions) -> Op:
        return self._issue(options, layout.BARRIER, None, None, None, ())

    def agree_on_split(self, options: CallOptions, text: str) -> Op:
        """A barrier that is a mismatch unless all ranks describe the split of the group with one text."""
        kept = _KeptWithText(text, None)
        return self._issue(options, layout.SPLIT, None, None, None, kept, signature=_signature(text))

    def broadcast(self, options: CallOptions, tensor: Tensor, root: int) -> Op:
        if root == self._rank:
            return self._issue(options, layout.BROADCAST, tensor, piece(tensor), None, tensor, peer=root)
        return self._issue(options, layout.BROADCAST, tensor, None, piece(tensor), tensor, peer=root)

    def all_reduce(self, options: CallOptions, tensors: Sequence[Tensor], reduction: Reduction) -> Op:
        return self._issue(
            options, layout.ALL_REDUCE, tensors[0], view(tensors), None, tensors, reduction=reduction
        )

    def reduce(self, options: CallOptions, tensor: Tensor, root: int, reduction: Reduction) -> Op:
        return self._issue(
            options, layout.REDUCE, tensor, piece(tensor), None, tensor, peer=root, reduction=reduction
        )

    def gather_sparse(self, options: CallOptions, tensor: Tensor, packed: Tensor, reduction: Reduction) -> Op:
        """Gathers every rank's `packed` entries of a sparse tensor. `Op.received` gives the result."""
        text = f"dense shape {list(tensor.shape)}, {tensor.sparse_dim()} sparse"
        return self._issue(
            options,
            layout.SPARSE_ALL_REDUCE,
            tensor,
            piece(packed),
            None,
            _KeptWithText(text, packed),
            reduction=reduction,
            signature=_signature(text),
        )

    def all_gather(
        self, options: CallOptions, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> Op:
        """An all-gather into a list of tensors for each rank."""
        flat = [tensor for tensors in outputs for tensor in tensors]
        expected = tuple([sum(sizes(tensors)) for tensors in outputs])
        kept = flat, inputs
        return self._issue(
            options, layout.ALL_GATHER, inputs[0], view(inputs), view(flat), kept, receive_sizes=expected
        )

    def all_gather_into(
        self, options: CallOptions, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Op:
        """An all-gather in which each output gets all ranks' copies of one input."""
        output = view_by_rank(outputs, self._size)
        return self._issue(options, layout.ALL_GATHER, inputs[0], view(inputs), output, (outputs, inputs))

    def gather(self, options: CallOptions, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Op:
        """Gathers on the root, where `outputs` has a tensor for each rank, or one for all."""
        expected = sizes(outputs) if len(outputs) > 1 else None
        kept = outputs, tensor
        output = view(outputs)
        return self._issue(
            options, layout.GATHER, tensor, piece(tensor), output, kept, peer=root, receive_sizes=expected
        )

    def scatter(self, options: CallOptions, tensor: Tensor, inputs: Sequence[Tensor], root: int) -> Op:
        """Scatters from the root. On the other ranks, `inputs` is empty."""
        kept = tensor, inputs
        sent = sizes(inputs) or None
        return self._issue(
            options, layout.SCATTER, tensor, view(inputs), piece(tensor), kept, peer=root, send_sizes=sent
        )

    def reduce_scatter(
        self, options: CallOptions, output: Tensor, inputs: Sequence[Tensor], reduction: Reduction
    ) -> Op:
        """A reduce-scatter from one input for each rank."""
        return self._issue(
            options,
            layout.REDUCE_SCATTER,
            output,
            view(inputs),
            piece(output),
            (output, inputs),
            reduction=reduction,
            send_sizes=sizes(inputs),
        )

    def reduce_scatter_from(
        self, options: CallOptions, outputs: Sequence[Tensor], inputs: Sequence[Tensor], reduction: Reduction
    ) -> Op:
        """A reduce-scatter in which each input holds all ranks' parts of one output."""
        input = view_by_rank(inputs, self._size)
        kept = outputs, inputs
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
        """An all-to-all with the given number of bytes to and from each rank."""
        return self._issue(
            options,
            layout.ALL_TO_ALL,
            inputs[0],
            view(inputs),
            view(outputs),
            (outputs, inputs),
            send_sizes=send_sizes,
            receive_sizes=receive_sizes,
        )

    def send(self, options: CallOptions, tensor: Tensor, peer: int, tag: int) -> Op:
        return self._issue(options, layout.SEND, tensor, piece(tensor), None, tensor, peer=peer, tag=tag)

    def recv(self, options: CallOptions, tensor: Tensor, peer: int, tag: int) -> Op:
        return self._issue(options, layout.RECV, tensor, None, piece(tensor), tensor, peer=peer, tag=tag)
