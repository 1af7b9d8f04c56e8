"""Ranks that each create only their own subgroup, so that one of torch's numbers names several groups."""

import os
import signal
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from jobs import store_on_rank_0, verdict_of
from waiting import until

import hangless

HOSTS = pytest.mark.parametrize("hosts", ["", "abab"], ids=["one host", "two hosts"])
HALVES = [[0, 1], [0, 1], [2, 3], [2, 3]]


def sum_in(group):
    tensor = torch.tensor(10 ** dist.get_rank())
    dist.all_reduce(tensor, group=group)
    return int(tensor)


def creates_its_own(rank, lists, named=()):
    try:
        return sum_in(dist.new_group(lists[rank], **dict(named)))
    except hangless.CollectiveError as error:
        return error


@HOSTS
def test_a_job_that_ends_at_once_still_gets_the_verdict(jobs, hosts):
    outcomes = jobs.run(creates_its_own, 4, HALVES, hosts=hosts)
    # The half that came first may be through its one call before anything is known.
    failed = [outcome for outcome in outcomes if outcome.value not in (11, 1100)]
    assert len(failed) >= 2
    message = verdict_of(failed, "mismatch", ())
    for expected in ("new_group of ranks 0-1", "new_group of ranks 2-3", "use_local_synchronization=True"):
        assert expected in message


def comes_after_the_others_have_gone(rank, lists):
    pids = [None] * len(lists)
    dist.all_gather_object(pids, os.getpid())
    if rank >= 2:
        until(lambda: not any(map(is_running, pids[:2])))
    return creates_its_own(rank, lists)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("lists", "hosts", "culprits"),
    [
        ([[0, 1], [0, 1], [2, 3, 4], [2, 3, 4], [2, 3, 4]], "", ()),
        (HALVES, "aabb", ()),
        ([[0, 1], [0, 1], [1, 2]], "", (2,)),
    ],
    ids=["uneven", "two hosts", "overlapping"],
)
def test_the_verdict_is_the_same_when_the_first_group_is_long_gone(jobs, lists, hosts, culprits):
    outcomes = jobs.run(comes_after_the_others_have_gone, len(lists), lists, hosts=hosts)
    assert [outcome.value for outcome in outcomes[:2]] == [11, 11]
    verdict_of(outcomes[2:], "mismatch", culprits)


def creates_legally(rank):
    sums = [creates_its_own(rank, HALVES, {"use_local_synchronization": True})]
    sums.append(creates_its_own(rank, [[0], [1], [2], [3]]))
    if rank < 2:  # As the job's last group, this needs no other rank on Gloo either.
        sums.append(creates_its_own(rank, HALVES))
    dist.barrier()
    return sums


@HOSTS
def test_the_ways_that_work_on_gloo_work(jobs, hosts):
    assert jobs.succeed(creates_legally, 4, hosts=hosts) == [
        [11, 1, 11],
        [11, 10, 11],
        [1100, 100],
        [1100, 1000],
    ]


def is_a_guest_twice(rank, world_size, init_method):
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # Otherwise Gloo itself reads the first round's addresses.
    store = dist.FileStore(init_method.removeprefix("file://"))
    sums = []
    for members in ([0, 1], [2, 3]):
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        group = dist.new_group(members, backend="hangless")
        if rank in members:
            sums.append(sum_in(group))
        store.add(f"{members} done", 1)
        until(lambda key=f"{members} done": store.add(key, 0) == world_size)
        dist.destroy_process_group()
    return sums


def test_a_group_under_an_earlier_stock_default_group_is_no_conflict(jobs):
    assert jobs.succeed(is_a_guest_twice, 4, timeout=None) == [[11], [11], [1100], [1100]]


def creates_without_a_store(rank, world_size, init_method):
    store = store_on_rank_0(rank, world_size, init_method)
    dist.init_process_group("hangless", store=store, rank=rank, world_size=world_size)
    pids = [None] * world_size
    dist.all_gather_object(pids, os.getpid())
    if rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    until(lambda: psutil.Process(pids[0]).status() == psutil.STATUS_STOPPED)
    return [sum_in(dist.new_group([1, 2], timeout=timedelta(seconds=10))) for _ in range(20)]


def test_subgroups_form_although_the_store_does_not_answer(jobs):
    outcomes = jobs.run(creates_without_a_store, 3, timeout=None, ranks=[1, 2])
    assert [outcome.value for outcome in outcomes] == [[110] * 20] * 2
