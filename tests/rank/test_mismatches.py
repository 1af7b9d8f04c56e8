"""Ranks that disagree about a call, a group or a line."""

import time

import pytest
import torch
import torch.distributed as dist
from jobs import LONG, all_reduce, caught, line_of, own_monitor, verdict_of

OPS = dist.ReduceOp


def _all_to_all(tensor, odd):
    sent = [2, 3, 2, 2] if odd else [2] * 4
    dist.all_to_all_single(tensor[:8], torch.ones(sum(sent)), [2] * 4, sent)


def _gather(tensor, odd):
    dist.gather(torch.ones(3 if odd else 2), list(tensor[:8].split(2)) if dist.get_rank() == 0 else None)


def _scatter(tensor, odd):
    dist.scatter(tensor[: 3 if odd else 2], list(torch.ones(8).split(2)) if dist.get_rank() == 0 else None)


def _all_gather(tensor, odd):
    size = 3 if odd else 2
    dist.all_gather_into_tensor(tensor[: 4 * size], torch.ones(size))


CASES = {
    "kind": (lambda t, odd: dist.broadcast(t, 0) if odd else dist.all_reduce(t), "broadcast"),
    "count": (lambda t, odd: dist.all_reduce(t[: 15 if odd else 16]), "[15]"),
    "dtype": (lambda t, odd: dist.all_reduce(t.view(torch.int32) if odd else t), "int32"),
    "op": (lambda t, odd: dist.all_reduce(t, OPS.MAX if odd else OPS.SUM), "max"),
    "root": (lambda t, odd: dist.broadcast(t, 1 if odd else 0), "from 1"),
    "bytes": (lambda t, odd: dist.broadcast(t[: 3 if odd else 4], 0), "[3]"),
    "barrier": (lambda t, odd: dist.barrier() if odd else dist.reduce(t, 0), "barrier"),
    "all_gather": (_all_gather, "[3]"),
    "reduce_scatter": (lambda t, odd: dist.reduce_scatter(t[: 2 + odd], [torch.ones(2 + odd)] * 4), "[3]"),
    "all_to_all": (_all_to_all, "all_to_all"),
    "gather": (_gather, "gather"),
    "scatter": (_scatter, "scatter"),
    "dense shape": (lambda t, odd: dist.all_reduce(torch.ones(5 if odd else 4).to_sparse()), "[5]"),
}


def disagrees(rank, case):
    tensor = torch.arange(16.0) + rank
    error = caught(CASES[case][0], tensor, rank == 3)
    assert torch.equal(tensor, torch.arange(16.0) + rank), "an output was written"
    return error


@pytest.mark.parametrize("case", CASES)
def test_the_odd_rank_is_named_and_no_output_is_touched(jobs, case):
    message = verdict_of(jobs.run(disagrees, 4, case), "mismatch", (3,))
    assert CASES[case][1] in message


def branches(rank, asleep=None):
    if rank == asleep:
        time.sleep(LONG)
    if rank == 1:
        dist.broadcast(torch.ones(1, dtype=torch.int64), 0)
    else:
        dist.all_reduce(torch.ones(1024))


@pytest.mark.integration
def test_with_two_ranks_nobody_is_blamed_and_both_lines_are_shown(jobs):
    message = verdict_of(jobs.run(branches, 2), "mismatch", ())
    for expected in (
        line_of(branches, "broadcast"),
        line_of(branches, "all_reduce"),
        "int64[1]",
        "float32[1024]",
    ):
        assert expected in message


def test_a_mismatch_does_not_wait_for_a_rank_that_never_comes(jobs):
    verdict_of(jobs.run(branches, 4, 3, ranks=[0, 1, 2]), "mismatch", (1,))


def late_majority(rank):
    time.sleep(0.4 * (rank == 2))
    branches(rank)


def test_a_late_rank_is_still_counted(jobs):
    verdict_of(jobs.run(late_majority, 3), "mismatch", (1,))


def no_room(rank):
    tensor = torch.zeros(8 - 4 * rank)
    error = caught(dist.recv, tensor, 0) if rank else caught(dist.send, tensor + 1, 1)
    assert not tensor.any()
    return error


def test_a_message_that_does_not_fit(jobs):
    verdict_of(jobs.run(no_room, 2), "mismatch", ())


def other_members(rank, lists):
    group = dist.new_group(lists[rank])
    if rank not in lists[rank]:
        time.sleep(LONG)
    while True:
        all_reduce(group)


@pytest.mark.parametrize(
    ("lists", "waiting", "culprits"),
    [
        ([[0, 1, 2], [0, 1, 2], [1, 2]], [0, 1, 2], (2,)),
        ([[0, 1, 2], [0, 1, 2], [0, 1]], [0, 1], (2,)),
        ([[0, 1], [0, 1], [2, 3], [2, 3]], [0, 1, 2, 3], ()),
    ],
)
def test_groups_of_one_name_with_different_members(jobs, lists, waiting, culprits):
    verdict_of(jobs.run(other_members, len(lists), lists, ranks=waiting), "mismatch", culprits)


def skips_a_call(rank):
    for _ in range(3):
        if rank != 2:
            dist.all_reduce(torch.ones(4))  # loss
        dist.all_reduce(torch.ones(4))  # accuracy
        if rank == 2:
            dist.all_reduce(torch.ones(4))  # loss, late


def test_call_sites_error_catches_a_skipped_call(jobs):
    message = verdict_of(jobs.run(skips_a_call, 3, call_sites="error"), "mismatch", (2,))
    assert line_of(skips_a_call, "# accuracy") in message


def skips_and_goes_on(rank):
    own_monitor()
    for _ in range(50):
        skips_a_call(rank)
    time.sleep(0.5)


def test_call_sites_warn_logs_each_pair_of_lines_once(jobs):
    assert [outcome.exit_code for outcome in jobs.run(skips_and_goes_on, 3, call_sites="warn")] == [0] * 3
    assert jobs.output().count(line_of(skips_a_call, "# loss, late")) == 1


def drifts(rank):
    if rank != 2:
        dist.all_reduce(torch.ones(4))  # skipped
    for _ in range(5):
        dist.all_reduce(torch.ones(4))
    dist.barrier()


def test_a_later_verdict_points_at_where_the_lines_diverged(jobs):
    assert line_of(drifts, "# skipped") in verdict_of(jobs.run(drifts, 3), "mismatch", (2,))
