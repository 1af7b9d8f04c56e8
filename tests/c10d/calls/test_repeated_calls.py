"""A call that is made again and again takes quicker ways, which must change nothing else."""

import ctypes
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from c10d.calls.local_reference import assert_same_bits
from c10d.calls.seeded_calls import Case
from jobs import caught, line_of, until

import hangless
from hangless.record._layout import PENDING
from hangless.testing import plant

pytestmark = pytest.mark.ranks(2)


def reduce_here(tensor, *args, **named):
    return dist.all_reduce(tensor, *args, **named)


@pytest.fixture(autouse=True)
def _the_line_is_known():
    for _ in range(2):
        reduce_here(torch.ones(2))


@pytest.mark.integration
def test_one_line_may_reduce_all_kinds_of_tensors():
    case = Case(1, 12)
    for dress in (torch.clone, lambda t: t.view(3, 4).mT.contiguous().mT, torch.nn.Parameter):
        tensor = dress(case.values(case.rank))
        reduce_here(tensor)
        assert_same_bits(tensor.detach().flatten(), case.reduced())
    largest = torch.tensor([case.rank, -case.rank])
    reduce_here(largest, dist.ReduceOp.MAX)
    assert largest.tolist() == [1, 0]
    reduce_here(largest, async_op=True).wait()
    assert largest.tolist() == [2, 0]


@pytest.mark.integration
def test_bad_tensors_are_still_refused():
    freed = torch.ones(8)
    rest = freed[4:]
    freed.untyped_storage().resize_(0)
    for tensor, op, problem in [
        (freed, dist.ReduceOp.SUM, "freed"),
        (rest, dist.ReduceOp.SUM, "freed"),
        (torch._neg_view(torch.ones(2)), dist.ReduceOp.SUM, "negated"),
        (torch.ones(2, device="meta"), dist.ReduceOp.SUM, "meta"),
        (torch.ones(1).expand(2), dist.ReduceOp.SUM, "share memory"),
        (torch.ones(2), dist.ReduceOp.BXOR, "no meaning"),
    ]:
        with pytest.raises(ValueError, match=problem):
            reduce_here(tensor, op)


def test_the_profiler_sees_it():
    with torch.profiler.profile() as profile:
        reduce_here(torch.ones(2))
    assert "hangless:all_reduce" in {event.name for event in profile.events()}


def test_a_verdict_has_its_line_and_later_calls_raise_it_too():
    error = caught(reduce_here, torch.ones(2 + dist.get_rank()))
    assert str(error).count(line_of(reduce_here, "dist.all_reduce")) >= 2
    assert caught(reduce_here, torch.ones(2)).verdict == error.verdict


def test_its_own_timeout_counts(tmp_path):
    options = dist.AllreduceOptions()
    options.asyncOp = False
    for limit in (None, None, timedelta(seconds=0.2)):
        if limit and dist.get_rank() == 1:
            until((tmp_path / "told").exists)
            return
        options.timeout = limit or options.timeout
        try:
            dist.group.WORLD.allreduce([torch.ones(2)], options)
        except hangless.CollectiveError as error:
            verdict = error.verdict
    (tmp_path / "told").touch()
    assert (verdict.cause, verdict.culprits) == ("absent", (1,))


def test_a_planted_fault_counts_it():
    plant("aborted", rank=1, operation=3)
    reduce_here(torch.ones(2))
    reduce_here(torch.ones(2))
    assert caught(reduce_here, torch.ones(2)).verdict.culprits == (1,)


@pytest.mark.parametrize("then", ["holds the GIL", "polls", "takes the future"])
def test_after_many_calls_that_were_awaited_at_once_one_that_is_not_still_moves(then):
    case = Case(2, 1_000_000)
    tensor = case.values(case.rank)
    for _ in range(200):
        dist.all_reduce(torch.ones(1), async_op=True).wait()
    work = dist.all_reduce(tensor, async_op=True)
    if then == "holds the GIL":
        while work.op.state == PENDING:
            ctypes.PyDLL(None).usleep(1000)
    else:
        until(work.is_completed if then == "polls" else work.get_future().done)
    assert_same_bits(tensor, case.reduced())
