"""Turns calls on checked CPU tensors into calls on memory, for one host or several."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor

from hangless import _native
from hangless.engines._interface import MemoryComm, Op
from hangless.engines._views import LOW_ADDRESS, lacks_memory, piece, sizes, view, view_by_rank
from hangless.record import _layout as layout
from hangless.record._snapshot import Arguments

if TYPE_CHECKING:
    from hangless._native import View

# Whether the caller waits, the index of its line, that line's hash where it must agree, and the timeout.
Call: TypeAlias = tuple[bool, int, int, int]
# The code of the reduce op, and this rank's factor.
Reduction: TypeAlias = tuple[int, float]
# The codes of dtype, item size and reduce op; the tensor's memory; the tensor.
Plain: TypeAlias = tuple[tuple[int, int, int], tuple[int, int], Tensor]

DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(layout.DTYPES) if name}
_PLAIN_CODES = {
    (dtype, op): (code, dtype.itemsize, op)
    for dtype, code in DTYPE_CODES.items()
    for op, name in enumerate(layout.REDUCE_OPS)
    if _native.can_reduce(code, op) and not dtype.is_complex and name != "premul_sum"
}
_STRIDED = torch.strided
_NO_REDUCTION = (0, 1.0)


def plain_reduction(tensor: object, op: object) -> Plain | None:
    """Describes the usual all-reduce, which needs no further check. None for every other.

    Asking torch about a tensor is most of what a small call costs, so each thing is asked once.
    """
    if type(tensor) is not Tensor or tensor.layout is not _STRIDED or not tensor.is_cpu or tensor.is_nested:
        return None
    codes, address = _PLAIN_CODES.get((tensor.dtype, hash(op))), tensor.data_ptr()
    if codes is None or not tensor.is_contiguous() or tensor.is_neg():
        return None
    if address < LOW_ADDRESS and lacks_memory(tensor):
        return None
    return codes, (address, tensor.nbytes), tensor


class _Described(NamedTuple):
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
        if isinstance(op.kept, _Described):
            return Arguments(text=op.kept.text)
        sends, receives = op.sizes()
        if op.kind == layout.GATHER:
            sends = tuple(size * (rank == op.peer) for rank, size in enumerate(sends))
        return Arguments(sends, receives)

    def _issue(
        self,
        call: Call,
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
        send_sizes: tuple[int, ...] | None = None,
        receive_sizes: tuple[int, ...] | None = None,
    ) -> Op:
        blocking, site, site_hash, timeout = call
        dtype, itemsize = (0, 1) if like is None else (DTYPE_CODES.get(like.dtype, 0), like.itemsize)
        if reduction is _NO_REDUCTION:
            site_hash = 0  # Other calls are rightly reached from different lines.
        return self.comm.issue(
            blocking, kind, dtype, itemsize, reduction[0], peer, tag, signature, site, site_hash,
            timeout, reduction[1], input, output, send_sizes, receive_sizes, kept,
        )  # fmt: skip

    def barrier(self, call: Call) -> Op:
        return self._issue(call, layout.BARRIER, None, None, None, ())

    def agree_on_split(self, call: Call, text: str) -> Op:
        return self._issue(
            call, layout.SPLIT, None, None, None, _Described(text, None), signature=_signature(text)
        )

    def broadcast(self, call: Call, tensor: Tensor, root: int) -> Op:
        input, output = (piece(tensor), None) if root == self._rank else (None, piece(tensor))
        return self._issue(call, layout.BROADCAST, tensor, input, output, tensor, peer=root)

    def all_reduce(self, call: Call, tensors: Sequence[Tensor], reduction: Reduction) -> Op:
        return self._issue(
            call, layout.ALL_REDUCE, tensors[0], view(tensors), None, tensors, reduction=reduction
        )

    def all_reduce_plain(self, call: Call, plain: Plain) -> Op:
        blocking, site, site_hash, timeout = call
        (dtype, itemsize, reduce_op), memory, tensor = plain
        return self.comm.issue(
            blocking, layout.ALL_REDUCE, dtype, itemsize, reduce_op, layout.NO_PEER, 0, 0, site, site_hash,
            timeout, 1.0, memory, None, None, None, tensor,
        )  # fmt: skip

    def reduce(self, call: Call, tensor: Tensor, root: int, reduction: Reduction) -> Op:
        return self._issue(
            call, layout.REDUCE, tensor, piece(tensor), None, tensor, peer=root, reduction=reduction
        )

    def gather_sparse(self, call: Call, tensor: Tensor, packed: Tensor, reduction: Reduction) -> Op:
        text = f"dense shape {list(tensor.shape)}, {tensor.sparse_dim()} sparse"
        kept, signature = _Described(text, packed), _signature(text)
        return self._issue(
            call,
            layout.SPARSE_ALL_REDUCE,
            tensor,
            piece(packed),
            None,
            kept,
            reduction=reduction,
            signature=signature,
        )

    def all_gather(self, call: Call, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> Op:
        """`outputs` has a list for each rank."""
        flat = [tensor for tensors in outputs for tensor in tensors]
        expected = tuple([sum(sizes(tensors)) for tensors in outputs])
        kept = flat, inputs
        return self._issue(
            call, layout.ALL_GATHER, inputs[0], view(inputs), view(flat), kept, receive_sizes=expected
        )

    def all_gather_into(self, call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Op:
        output = view_by_rank(outputs, self._size)
        return self._issue(call, layout.ALL_GATHER, inputs[0], view(inputs), output, (outputs, inputs))

    def gather(self, call: Call, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Op:
        """On the root, `outputs` is a tensor for each rank or one for all."""
        expected = sizes(outputs) if len(outputs) > 1 else None
        kept = outputs, tensor
        return self._issue(
            call, layout.GATHER, tensor, piece(tensor), view(outputs), kept, peer=root, receive_sizes=expected
        )

    def scatter(self, call: Call, tensor: Tensor, inputs: Sequence[Tensor], root: int) -> Op:
        kept, sent = (tensor, inputs), sizes(inputs) or None
        return self._issue(
            call, layout.SCATTER, tensor, view(inputs), piece(tensor), kept, peer=root, send_sizes=sent
        )

    def reduce_scatter(
        self, call: Call, output: Tensor, inputs: Sequence[Tensor], reduction: Reduction
    ) -> Op:
        kept, sent = (output, inputs), sizes(inputs)
        return self._issue(
            call,
            layout.REDUCE_SCATTER,
            output,
            view(inputs),
            piece(output),
            kept,
            reduction=reduction,
            send_sizes=sent,
        )

    def reduce_scatter_from(
        self, call: Call, outputs: Sequence[Tensor], inputs: Sequence[Tensor], reduction: Reduction
    ) -> Op:
        input, kept = view_by_rank(inputs, self._size), (outputs, inputs)
        return self._issue(
            call, layout.REDUCE_SCATTER, outputs[0], input, view(outputs), kept, reduction=reduction
        )

    def all_to_all(
        self,
        call: Call,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        send_sizes: tuple[int, ...],
        receive_sizes: tuple[int, ...],
    ) -> Op:
        views, kept = (view(inputs), view(outputs)), (outputs, inputs)
        return self._issue(
            call,
            layout.ALL_TO_ALL,
            inputs[0],
            *views,
            kept,
            send_sizes=send_sizes,
            receive_sizes=receive_sizes,
        )

    def send(self, call: Call, tensor: Tensor, peer: int, tag: int) -> Op:
        return self._issue(call, layout.SEND, tensor, piece(tensor), None, tensor, peer=peer, tag=tag)

    def recv(self, call: Call, tensor: Tensor, peer: int, tag: int) -> Op:
        return self._issue(call, layout.RECV, tensor, None, piece(tensor), tensor, peer=peer, tag=tag)
