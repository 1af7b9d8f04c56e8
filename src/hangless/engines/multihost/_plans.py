"""What a collective between hosts is to move, worked out on the thread that issues it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hangless import _native
from hangless.engines._tracked import Call
from hangless.engines.multihost._headers import CallHeader, balance_of, fingerprint, mix
from hangless.engines.multihost._spans import Span
from hangless.record import _layout as layout
from hangless.record._agreement import COPIES, PAIRWISE, Field, codes_of, compared_dtype, kinds_with
from hangless.record._layout import ALL_GATHER, ALL_TO_ALL, GATHER, REDUCE_SCATTER, SCATTER

IN_PLACE = (layout.ALL_REDUCE, layout.REDUCE)
"""The kinds whose result replaces their input."""
# The kinds whose header holds the tensor's length, and those whose header holds the dtype and the op.
# Every header holds the root and the signature, since a kind that has none records the same on all ranks.
_EQUAL_LENGTH = codes_of(kinds_with(Field.ELEMENTS, Field.BYTES))
_EQUAL_ARITHMETIC = codes_of(kinds_with(Field.DTYPE, Field.REDUCE_OP))

_SUM = layout.REDUCE_OPS.index("sum")
_AVG = layout.REDUCE_OPS.index("avg")
_PREMUL_SUM = layout.REDUCE_OPS.index("premul_sum")
_INT64 = layout.DTYPES.index("int64")
_FLOAT32 = layout.DTYPES.index("float32")
_COMPLEX64 = layout.DTYPES.index("complex64")


class Plan(Call):
    """A call between hosts, with the memory that it reads and writes and the header that it sends first."""

    input: Span
    output: Span
    header: CallHeader
    site: int
    """This rank's number for the user's line."""


class Arithmetic(NamedTuple):
    """How a reduction is computed, at once or in stages.

    Partial results stay in the wider type in which they are computed, so that only the last step rounds.
    """

    dtype: int
    op: int
    weights: list[float]
    """Each rank's factor in a premultiplied sum."""
    growth: int
    """The bytes of a partial result for each byte of input."""
    partial_codes: tuple[int, int]
    """The dtype of partial results, and the op that combines them."""

    @classmethod
    def of(cls, plan: Plan, headers: Sequence[CallHeader]) -> Arithmetic:
        _, dtype, itemsize, op, *_ = plan.metadata
        name = layout.DTYPES[dtype]
        if "int" in name and op == _AVG:
            partial_dtype = _INT64
            growth = 8 // itemsize
        elif name == "complex32":
            partial_dtype = _COMPLEX64
            growth = 8 // itemsize
        elif "float" in name and itemsize < 4:
            partial_dtype = _FLOAT32
            growth = 4 // itemsize
        else:
            partial_dtype = dtype
            growth = 1
        # Weights are applied before the first sum, and an average is divided after the last.
        partial_op = _SUM if op in (_AVG, _PREMUL_SUM) else op
        return cls(dtype, op, [header.weight for header in headers], growth, (partial_dtype, partial_op))

    @property
    def changes_inputs(self) -> bool:
        """Whether an input must go through `prepare` before it can serve as a partial result."""
        return self.growth > 1 or self.op == _PREMUL_SUM

    def prepare(self, source: Span, rank: int, into: Span) -> Span:
        """Turns this rank's input into a partial result: widened, and weighted if the op asks for that."""
        _native.reduce(
            self.dtype, self.op, into.address, [source.address], [self.weights[rank]], source.length, True, 0
        )
        return into

    def finish(self, inputs: list[int], into: Span, *, raw: bool) -> None:
        """Computes the final result from the inputs at these addresses.

        With `raw`, they are the tensors of all ranks, in order. Without, they are partial results.
        """
        weights = self.weights if raw else None
        _native.reduce(
            self.dtype, self.op, into.address, inputs, weights, into.length, raw, len(self.weights)
        )


def _blocks(
    size: int, given: tuple[int, ...] | None, total: int, only: int = layout.NO_PEER
) -> tuple[int, ...]:
    """The bytes of each rank's block: as given, or `total` split evenly, or all of it for rank `only`."""
    if given is not None:
        return given
    if only == layout.NO_PEER:
        return (total // size,) * size
    return tuple([total if rank == only else 0 for rank in range(size)])


def sizes_by_rank(
    kind: int,
    rank: int,
    size: int,
    root: int,
    lengths: tuple[int, int],
    given: tuple[tuple[int, ...] | None, tuple[int, ...] | None],
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The bytes sent to each rank, and expected from each. Both are empty for a kind without blocks.

    `lengths` are the bytes of the whole input and output. `given` has their blocks, where the user gave them.
    """
    sent, expected = lengths
    send_sizes, receive_sizes = given
    if kind == ALL_GATHER:
        return (sent,) * size, _blocks(size, receive_sizes, expected)
    if kind == GATHER:
        return _blocks(size, None, sent, root), _blocks(size, receive_sizes, expected)
    if kind in (SCATTER, REDUCE_SCATTER, ALL_TO_ALL):
        only = {SCATTER: root, REDUCE_SCATTER: rank}.get(kind, layout.NO_PEER)
        return _blocks(size, send_sizes, sent), _blocks(size, receive_sizes, expected, only)
    return (), ()


def signature_of(kind: int, sends: Sequence[int], receives: Sequence[int]) -> int:
    """A hash of the sizes of the blocks, where all ranks must give the same; else 0.

    csrc/collective.c computes the same value for calls on one host.
    """
    signature = 0
    if kind in (ALL_GATHER, REDUCE_SCATTER):
        for size in receives if kind == ALL_GATHER else sends:
            signature = mix(signature + 1, size)
    return signature


def header_of(call: Plan, rank: int, weight: float, site_hash: int, max_inline_bytes: int) -> CallHeader:
    """The header by which other ranks check this call against their own.

    An input of at most `max_inline_bytes` travels with the header, which saves the later steps.
    """
    kind, dtype, itemsize, op, elements, root, _, signature = call.metadata
    length = call.input.length
    is_copy = kind in COPIES
    agreed = elements * itemsize if kind in _EQUAL_LENGTH else 0
    codes = (dtype, op) if kind in _EQUAL_ARITHMETIC else (0, 0)
    balance = 0
    is_inline = length <= max_inline_bytes
    if kind in PAIRWISE:
        balance = balance_of(rank, call.sends, call.receives)
        # A receiver can find its block in an inline input only if all blocks have one size.
        is_inline = is_inline and (kind == GATHER or len(set(call.sends)) == 1)
    elif kind == layout.SPARSE_ALL_REDUCE:
        balance = length  # Its size differs from rank to rank, and the others learn it from here.
    return CallHeader(
        fingerprint(kind, *codes, root, agreed, signature),
        balance,
        weight,
        call.site if is_copy else site_hash,
        rank,
        length if is_inline else -1,
        compared_dtype(dtype, length + call.output.length) if is_copy else 0,
    )
