"""Each place that compares calls must notice just the differences that the table lists."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from msgspec.structs import replace

import hangless
from hangless.c10d import _cuda_metadata as cuda
from hangless.diagnosis.rules._mismatch import fingerprint
from hangless.importers._disagreements import _what_must_agree
from hangless.record._agreement import AGREEMENT, Field, fields_in_dumps, fields_on_nccl
from hangless.record._snapshot import POINT_TO_POINT, Kind, Operation


class Arguments(NamedTuple):
    """What a rank passes to a collective on two ranks. `length` is that of one block."""

    root: int = 0
    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    length: int = 4

    def block(self):
        return torch.ones(self.length, dtype=self.dtype)

    def blocks(self):
        return [self.block(), self.block()]


USUAL = Arguments()
# Arguments that differ from the usual ones, and the fields in which they do.
CHANGES = {
    USUAL: set(),
    Arguments(root=1): {Field.ROOT},
    Arguments(dtype=torch.int32): {Field.DTYPE},
    Arguments(op="MAX"): {Field.REDUCE_OP},
    Arguments(dtype=torch.float64, length=2): {Field.DTYPE, Field.ELEMENTS},
    Arguments(length=6): {Field.ELEMENTS, Field.BYTES, Field.SIGNATURE},
}


def test_every_collective_has_a_row():
    assert set(AGREEMENT) == set(Kind) - POINT_TO_POINT


@pytest.mark.parametrize("kind", AGREEMENT)
@pytest.mark.parametrize(
    ("compared", "fields_of"),
    [(fingerprint, lambda kind: AGREEMENT[kind].fields), (_what_must_agree, fields_in_dumps)],
    ids=["ledgers", "dumps"],
)
def test_records(kind, compared, fields_of):
    usual = Operation(1, "world", 1, kind, dtype="float32", count=4, itemsize=4, reduce_op="sum", peer=0)
    for change, fields in [
        ({"id": 2, "tag": 7, "timeout": 5.0}, set()),
        ({"peer": 1}, {Field.ROOT}),
        ({"dtype": "int32"}, {Field.DTYPE}),
        ({"reduce_op": "max"}, {Field.REDUCE_OP}),
        ({"count": 2, "itemsize": 8}, {Field.ELEMENTS}),
        ({"itemsize": 8}, {Field.BYTES}),
        ({"signature": 1}, {Field.SIGNATURE}),
    ]:
        is_noticed = compared(replace(usual, **change)) != compared(usual)
        assert is_noticed == bool(fields.intersection(fields_of(kind))), change
    for other in AGREEMENT.keys() - {kind}:
        assert compared(replace(usual, kind=other)) != compared(usual)


def cuda_digests(arguments):
    """By kind. Only the tensors' sizes and types are read, so no GPU is needed."""
    one = [arguments.block()]
    two = arguments.blocks()
    op = dist.ReduceOp(getattr(dist.ReduceOp, arguments.op))
    first = 2, 0, SimpleNamespace(rootRank=arguments.root, reduceOp=op)
    calls = {
        Kind.BARRIER: cuda.BARRIER,
        Kind.BROADCAST: cuda.broadcast(*first, one),
        Kind.ALL_REDUCE: cuda.all_reduce(*first, one),
        Kind.REDUCE: cuda.reduce(*first, one),
        Kind.ALL_GATHER: cuda.all_gather(*first, [two], one),
        Kind.GATHER: cuda.gather(*first, [two], one),
        Kind.SCATTER: cuda.scatter(*first, one, [two]),
        Kind.REDUCE_SCATTER: cuda.reduce_scatter(*first, one, [two]),
        Kind.ALL_TO_ALL: cuda.all_to_all(*first, two, two),
    }
    return {kind: digest for kind, (_, digest, _) in calls.items()}


def test_cuda_digests():
    usual = cuda_digests(USUAL)
    assert len(set(usual.values())) == len(usual)
    for arguments, fields in CHANGES.items():
        noticed = {kind for kind, digest in cuda_digests(arguments).items() if digest != usual[kind]}
        assert noticed == {kind for kind in usual if fields.intersection(fields_on_nccl(kind))}, arguments


def make_call(kind, arguments, group):
    root = arguments.root
    block = arguments.block()
    blocks = arguments.blocks()
    op = getattr(dist.ReduceOp, arguments.op)
    roots_blocks = blocks if dist.get_rank() == root else None
    match kind:
        case Kind.BARRIER:
            dist.barrier(group)
        case Kind.BROADCAST:
            dist.broadcast(block, root, group)
        case Kind.ALL_REDUCE:
            dist.all_reduce(block, op, group)
        case Kind.REDUCE:
            dist.reduce(block, root, op, group)
        case Kind.ALL_GATHER:
            dist.all_gather(blocks, block, group)
        case Kind.GATHER:
            dist.gather(block, roots_blocks, root, group)
        case Kind.SCATTER:
            dist.scatter(block, roots_blocks, root, group)
        case Kind.REDUCE_SCATTER:
            dist.reduce_scatter(block, blocks, op, group)
        case Kind.ALL_TO_ALL:
            dist.all_to_all(arguments.blocks(), blocks, group)
        case Kind.SPARSE_ALL_REDUCE:
            # The shape, which the signature stands for, changes only where the bytes do.
            dist.all_reduce(torch.ones(block.nbytes, dtype=block.dtype).to_sparse(), op, group)
        case Kind.SPLIT:
            hangless.split_group([[0, 1]] if block.nbytes == 16 else [[0], [1]], group)


def mismatches(rank, cases):
    """Rank 0 makes the usual call of each case, and rank 1 the changed one."""
    group = dist.new_group()
    found = []
    for calls in cases:
        try:
            make_call(*calls[rank], group)
            dist.barrier(group)
        except hangless.CollectiveError as error:
            assert error.verdict.cause == "mismatch", error
            found.append(calls)
            dist.barrier()
            dist.destroy_process_group(group)
            group = dist.new_group()
    return found


@pytest.mark.parametrize("hosts", ["", "ab"], ids=["one host", "two hosts"])
def test_engines(jobs, hosts):
    cases = []
    expected = []
    for kind, row in AGREEMENT.items():
        if kind is Kind.CREATE:  # It takes no arguments, and is every group's first call.
            continue
        for arguments, fields in CHANGES.items():
            if kind is Kind.SPARSE_ALL_REDUCE and arguments.op != "SUM":  # Refused before any comparison.
                continue
            cases.append(((kind, USUAL), (kind, arguments)))
            if fields.intersection(row.fields) or (row.pairwise and Field.BYTES in fields):
                expected.append(cases[-1])
        if kind is not Kind.BARRIER:
            cases.append(((kind, USUAL), (Kind.BARRIER, USUAL)))
            expected.append(cases[-1])
    for outcome in jobs.run(mismatches, 2, cases, hosts=hosts):
        assert outcome.value == expected, outcome.traceback
