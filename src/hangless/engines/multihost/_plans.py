"""What a call between hosts is to move, worked out on the thread that issues it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from hangless import _native
from hangless.engines._tracked import Call
from hangless.engines.multihost._headers import CallHeader, balance_of, fingerprint, mix
from hangless.engines.multihost._spans import Span
from hangless.record import _layout as layout
from hangless.record._agreement import PAIRWISE as PAIRWISE
from hangless.record._agreement import Field, codes_of, kinds_with
from hangless.record._layout import ALL_GATHER, ALL_TO_ALL, GATHER, REDUCE_SCATTER, SCATTER

IN_PLACE = (layout.ALL_REDUCE, layout.REDUCE)
# The kinds whose header holds the tensor's length, and those whose header holds the dtype and the op.
# Every header holds the root and the signature, since a kind that has none records the same on all ranks.
_EQUAL_LENGTH = codes_of(kinds_with(Field.ELEMENTS, Field.BYTES))
_EQUAL_ARITHMETIC = codes_of(kinds_with(Field.DTYPE, Field.REDUCE_OP))
_SUM, _AVG, _PREMUL_SUM = (layout.REDUCE_OPS.index(name) for name in ("sum", "avg", "premul_sum"))
_INT64, _FLOAT32, _COMPLEX64 = (layout.DTYPES.index(name) for name in ("int64", "float32", "complex64"))


class Plan(Call):
    input: Span
    output: Span
    card: CallHeader


class Arithmetic(NamedTuple):
    """A reduction that may be made in stages. Partial results keep the type that is computed in."""

    dtype: int
    op: int
    weights: list[float]
    growth: int
    """The bytes of a partial result for each byte of input."""
    partial_codes: tuple[int, int]

    @classmethod
    def of(cls, plan: Plan, headers: Sequence[CallHeader]) -> Arithmetic:
        _, dtype, itemsize, op, *_ = plan.facts
        name, wide, size = layout.DTYPES[dtype], dtype, itemsize
        if "int" in name and op == _AVG:
            wide, size = _INT64, 8
        elif name == "complex32":
            wide, size = _COMPLEX64, 8
        elif "float" in name and itemsize < 4:
            wide, size = _FLOAT32, 4
        codes = wide, _SUM if op in (_AVG, _PREMUL_SUM) else op
        return cls(dtype, op, [header.weight for header in headers], size // itemsize, codes)

    @property
    def changes_inputs(self) -> bool:
        return self.growth > 1 or self.op == _PREMUL_SUM

    def prepare(self, source: Span, rank: int, into: Span) -> Span:
        _native.reduce(
            self.dtype, self.op, into.address, [source.address], [self.weights[rank]], source.length, True, 0
        )
        return into

    def finish(self, inputs: list[int], into: Span, *, raw: bool) -> None:
        """Raw inputs are those of all ranks, in order."""
        weights = self.weights if raw else None
        _native.reduce(
            self.dtype, self.op, into.address, inputs, weights, into.length, raw, len(self.weights)
        )


def _blocks(
    size: int, given: tuple[int, ...] | None, total: int, only: int = layout.NO_PEER
) -> tuple[int, ...]:
    if given is not None:
        return given
    if only == layout.NO_PEER:
        return (total // size,) * size
    return tuple([total * (rank == only) for rank in range(size)])


def sizes_by_rank(
    kind: int,
    rank: int,
    size: int,
    root: int,
    lengths: tuple[int, int],
    given: tuple[tuple[int, ...] | None, tuple[int, ...] | None],
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The bytes sent to each rank, and expected from each."""
    (sent, expected), (send_sizes, receive_sizes) = lengths, given
    if kind == ALL_GATHER:
        return (sent,) * size, _blocks(size, receive_sizes, expected)
    if kind == GATHER:
        return _blocks(size, None, sent, root), _blocks(size, receive_sizes, expected)
    if kind in (SCATTER, REDUCE_SCATTER, ALL_TO_ALL):
        only = {SCATTER: root, REDUCE_SCATTER: rank}.get(kind, layout.NO_PEER)
        return _blocks(size, send_sizes, sent), _blocks(size, receive_sizes, expected, only)
    return (), ()


def signature_of(kind: int, sends: Sequence[int], receives: Sequence[int]) -> int:
    sizes = receives if kind == ALL_GATHER else sends if kind == REDUCE_SCATTER else ()
    return reduce(lambda hash, size: mix(hash + 1, size), sizes, 0)


def header_of(
    call: Call, rank: int, length: int, weight: float, site: int, max_inline_bytes: int
) -> CallHeader:
    """`length` is that of the input."""
    kind, dtype, itemsize, op, elements, root, _, signature = call.facts
    agreed = elements * itemsize if kind in _EQUAL_LENGTH else 0
    codes = (dtype, op) if kind in _EQUAL_ARITHMETIC else (0, 0)
    balance, is_inline = 0, length <= max_inline_bytes
    if kind in PAIRWISE:
        balance = balance_of(rank, call.sends, call.receives)
        is_inline = is_inline and (
            kind == GATHER or len(set(call.sends)) == 1
        )  # Others must find their part.
    elif kind == layout.SPARSE_ALL_REDUCE:
        balance = length
    return CallHeader(
        fingerprint(kind, *codes, root, agreed, signature),
        balance,
        weight,
        site,
        rank,
        length if is_inline else -1,
    )
