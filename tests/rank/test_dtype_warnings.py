"""Calls that only copy, to which ranks pass different dtypes. They go ahead, with one warning."""

import logging
import os
import re
import time

import pytest
import torch
import torch.distributed as dist
from jobs import LONG, caught, line_of, own_monitor, verdict_of
from waiting import until

HOSTS = pytest.mark.parametrize("hosts", ["", "aab"], ids=["one host", "two hosts"])
F32, I32, U8 = torch.float32, torch.int32, torch.uint8


def warnings_in(output):
    """The first line of each warning, from the name of the call to the dtypes."""
    return re.findall(r"ranks passed different dtypes to (.*) \(", output)


def block(dtype, nbytes=16):
    return torch.ones(nbytes, dtype=U8).view(dtype) if nbytes else torch.empty(0, dtype=dtype)


def blocks(dtype, nbytes=16):
    return [block(dtype, nbytes) for _ in range(3)]


def each_copy(rank, dtype, nbytes=16):
    """Every kind of call that copies, with rank 0 as the root and the sender."""
    tensor = block(dtype, nbytes)
    roots_blocks = blocks(dtype, nbytes) if rank == 0 else None
    dist.broadcast(tensor, 0)
    dist.all_gather(blocks(dtype, nbytes), tensor)
    dist.gather(tensor, roots_blocks)
    dist.scatter(tensor, roots_blocks)
    dist.all_to_all_single(block(dtype, 3 * nbytes), block(dtype, 3 * nbytes))
    if rank == 0:
        dist.send(tensor, 2)
    elif rank == 2:
        dist.recv(tensor)


def repeats_each_copy(rank):
    for nbytes in [16] * 100 + [2**20]:
        each_copy(rank, I32 if rank == 2 else F32, nbytes)
    return dist.group.WORLD._group.engine.comm.completed


@HOSTS
def test_each_kind_of_copy_goes_ahead_and_is_warned_of_once(jobs, hosts):
    assert [outcome.value for outcome in jobs.run(repeats_each_copy, 3, hosts=hosts)] == [506] * 3
    output = jobs.output()
    kinds = ["a send and its recv", "all_gather", "all_to_all", "broadcast", "gather", "scatter"]
    assert sorted(warnings_in(output)) == [f"{kind}: float32 and int32" for kind in kinds]
    assert re.search(rf"rank 0 +send +float32\[4\] to 2 +{line_of(each_copy, 'dist.send')}", output)
    assert re.search(rf"rank 2 +recv +int32\[4\] from any rank +{line_of(each_copy, 'dist.recv')}", output)


def ends_at_once(rank, world_size, init_method, how):
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    group = dist.new_group([1, 2])  # Between hosts, the coordinator then has no part in the call.
    if rank == 1:
        dist.broadcast(torch.ones(2, dtype=torch.bfloat16), 1, group)  # sends
    elif rank == 2:
        dist.broadcast(torch.ones(2, dtype=torch.float16), 1, group)  # receives
    if how == "os._exit":
        os._exit(0)
    dist.destroy_process_group()


@pytest.mark.parametrize("hosts", ["", "abc"], ids=["one host", "three hosts"])
@pytest.mark.parametrize("how", ["destroy", "os._exit"])
def test_a_job_that_ends_right_after_the_call_gets_both_dtypes_and_lines(jobs, hosts, how):
    jobs.run(ends_at_once, 3, how, hosts=hosts, timeout=None)
    output = jobs.output()
    assert warnings_in(output) == ["broadcast: bfloat16 and float16"]
    assert re.search(rf"rank 1 +broadcast +bfloat16\[2\] from 1 +{line_of(ends_at_once, '# sends')}", output)
    assert re.search(
        rf"rank 2 +broadcast +float16\[2\] from 1 +{line_of(ends_at_once, '# receives')}", output
    )


def ends_before_it_can_log(rank):
    logging.getLogger("hangless").addFilter(lambda record: os._exit(0))
    dist.broadcast(block([F32, I32][rank]), 0)
    if rank == 0:
        time.sleep(LONG)


@pytest.mark.parametrize("hosts", ["", "ab"], ids=["one host", "two hosts"])
def test_the_monitor_prints_a_warning_that_a_rank_got_and_did_not_log(jobs, hosts):
    jobs.run(ends_before_it_can_log, 2, hosts=hosts)
    assert warnings_in(jobs.output()) == ["broadcast: float32 and int32"]


def reduces_from_other_lines(rank):
    if rank == 2:
        dist.all_reduce(torch.ones(4))  # accuracy
    else:
        dist.all_reduce(torch.ones(4))  # loss


@HOSTS
def test_call_sites_also_warns_in_a_job_that_ends_at_once(jobs, hosts):
    jobs.run(reduces_from_other_lines, 3, hosts=hosts, call_sites="warn")
    output = jobs.output()
    assert output.count("reached all_reduce from a different line") == 1
    assert line_of(reduces_from_other_lines, "# accuracy") in output


def copies_rightly(rank):
    each_copy(rank, [F32, F32, U8][rank])
    each_copy(rank, [F32, F32, I32][rank], nbytes=0)
    # Only the root's bytes arrive anywhere.
    dist.broadcast(block([U8, F32, I32][rank]), 0)
    # Torch takes the real view of a complex tensor in some calls, and not in others.
    dist.group.WORLD.broadcast([block([torch.complex64, F32, F32][rank])]).wait()


@HOSTS
def test_raw_bytes_and_empty_tensors_get_no_warning(jobs, hosts):
    jobs.succeed(copies_rightly, 3, hosts=hosts)
    assert not jobs.output()


def fails_on_the_garbage(rank):
    length = torch.tensor([4], dtype=F32 if rank == 0 else I32)
    dist.broadcast(length, 0)
    return caught(dist.all_reduce, torch.ones(int(length) % 5))


def test_the_warning_is_not_lost_when_the_garbage_fails_the_group(jobs):
    verdict_of(jobs.run(fails_on_the_garbage, 2), "mismatch", ())
    assert warnings_in(jobs.output()) == ["broadcast: float32 and int32"]


def runs_on(rank, done):
    own_monitor()
    for _ in range(2):
        dist.broadcast(block([F32, I32][rank]), 0, dist.new_group())
    until(done.exists)


def test_a_running_job_is_warned_through_a_ranks_log_and_once_for_all_groups(jobs, tmp_path):
    ranks = jobs.start(runs_on, 2, tmp_path / "done")
    until(lambda: "hangless: ranks passed different dtypes" in ranks.output(0))
    (tmp_path / "done").touch()
    assert len(warnings_in(jobs.output())) == 1
