"""What must agree between the ranks that call one collective.

Calls are compared in five places, and `AGREEMENT` is the rule for all of them:

- csrc/collective.c, on one host. It repeats the table in C, and a test holds the two together.
- engines/multihost/_plans.py, between hosts.
- c10d/_cuda_metadata.py, for calls on CUDA tensors.
- diagnosis/rules/_mismatch.py, to tell which ranks are on which side of a mismatch.
- importers/_disagreements.py, for the dumps and logs of jobs that did not use hangless.

There are two exceptions, which `fields_in_dumps` and `fields_on_nccl` state.

Calls that only copy may differ in their dtypes. That gets a warning, from diagnosis/rules/_dtypes.py.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from hangless.record._layout import DTYPES, KINDS
from hangless.record._snapshot import JobSnapshot, Kind, Operation


class Field(Enum):
    """An argument that ranks may have to agree on. Its value names the attribute of `Operation`."""

    ROOT = "peer"
    DTYPE = "dtype"
    REDUCE_OP = "reduce_op"
    ELEMENTS = "count"
    BYTES = "nbytes"
    """The size of a tensor that is only copied, so that its dtype does not matter."""
    SIGNATURE = "signature"
    """A hash of the bytes of each rank's block, of a sparse tensor's shape, or of a split's lists."""


class Agreement(NamedTuple):
    """What must agree in one kind of collective, besides the kind itself."""

    fields: tuple[Field, ...] = ()
    """These are equal on all ranks. The digests in ledgers hash them in this order, so it must stay."""
    pairwise: bool = False
    """Whether the bytes that each rank sends to another must be what that one expects."""


AGREEMENT = {
    Kind.CREATE: Agreement(),
    Kind.BARRIER: Agreement(),
    Kind.BROADCAST: Agreement((Field.ROOT, Field.BYTES)),
    Kind.ALL_REDUCE: Agreement((Field.DTYPE, Field.REDUCE_OP, Field.ELEMENTS)),
    Kind.REDUCE: Agreement((Field.ROOT, Field.DTYPE, Field.REDUCE_OP, Field.ELEMENTS)),
    Kind.ALL_GATHER: Agreement((Field.SIGNATURE,)),
    Kind.GATHER: Agreement((Field.ROOT,), pairwise=True),
    Kind.SCATTER: Agreement((Field.ROOT,), pairwise=True),
    Kind.REDUCE_SCATTER: Agreement((Field.DTYPE, Field.REDUCE_OP, Field.SIGNATURE)),
    Kind.ALL_TO_ALL: Agreement(pairwise=True),
    Kind.SPARSE_ALL_REDUCE: Agreement((Field.DTYPE, Field.REDUCE_OP, Field.SIGNATURE)),
    Kind.SPLIT: Agreement((Field.SIGNATURE,)),
}
"""One row for each kind of collective. Sends and receives are matched, not compared, and have none."""


def fields_in_dumps(kind: Kind) -> tuple[Field, ...]:
    """The first exception: Flight Recorder dumps and NCCL's logs record no root and no reduce op."""
    return tuple(field for field in AGREEMENT[kind].fields if field not in (Field.ROOT, Field.REDUCE_OP))


def fields_on_nccl(kind: Kind) -> tuple[Field, ...]:
    """The second exception: NCCL's gather and scatter take only blocks of one size."""
    fields = AGREEMENT[kind].fields
    return (*fields, Field.BYTES) if kind in (Kind.GATHER, Kind.SCATTER) else fields


def kinds_with(*fields: Field) -> frozenset[Kind]:
    """The kinds in which any of these fields must be equal."""
    return frozenset(kind for kind, row in AGREEMENT.items() if not set(fields).isdisjoint(row.fields))


def codes_of(kinds: frozenset[Kind]) -> frozenset[int]:
    """The numbers by which engines and ledgers know these kinds."""
    return frozenset(map(KINDS.index, kinds))


PAIRWISE_KINDS = frozenset(kind for kind, row in AGREEMENT.items() if row.pairwise)
PAIRWISE = codes_of(PAIRWISE_KINDS)
"""The codes of the kinds whose sizes must match pair by pair."""

COPY_KINDS = PAIRWISE_KINDS | {Kind.BROADCAST, Kind.ALL_GATHER}
COPIES = codes_of(COPY_KINDS)
"""The codes of the collectives that copy tensors, and compute nothing."""
RAW_DTYPES = ("", "uint8")
"""The dtypes that fit any other in a copy: one that ledgers have no name for, and that of plain bytes."""
_RAW_CODES = frozenset(map(DTYPES.index, RAW_DTYPES))


def compared_dtype(dtype: int, nbytes: int) -> int:
    """The code by which engines compare the dtype of a copy, or 0 if any fits. As `origin_of` in comm.h."""
    return dtype if nbytes and dtype not in _RAW_CODES else 0


_CALL_BITS = 47
_CALL_MASK = (1 << _CALL_BITS) - 1


CHECKPOINT_STRIDES = (4, 16, 64, 256, 1024, 4096)
"""Which finished CUDA collectives stay in the ledger for their digests. Their records are called checkpoints.

For each stride, those of the last two multiples are kept.
Ranks that are less than a stride apart then have the digest of one and the same collective.
"""


def digest_to_compare(call: Operation) -> int:
    """What monitors compare of a finished CUDA collective: its two digests, cut to fit one number.

    The low bits are from the digest of what must agree, and the 16 above them from that of the dtypes.
    """
    return (call.tag & _CALL_MASK) | (call.offered & 0xFFFF) << _CALL_BITS


def differ_only_in_dtypes(first: int, second: int) -> bool:
    """Whether two different results of `digest_to_compare` stand for the same calls."""
    return not (first ^ second) & _CALL_MASK


def has_conflicts(job: JobSnapshot) -> bool:
    """Whether an engine has flagged a call for its lines or dtypes, so that a warning is due."""
    return any(call.sites_differ or call.dtypes_differ for rank in job.ranks for call in rank.operations)
