"""A CUDA error on one rank is that rank's fault. These scenarios also run on a real GPU."""

import os
import resource
import time

import pytest
import torch
import torch.distributed as dist
from faulty_gpus import (
    ASSERT,
    allocate_too_much,
    assert_names_gpu,
    await_gpu_on_record,
    break_gpu,
    identify_gpu,
    trip_an_assert,
)
from gpu_jobs import all_reduce, keep_stream_busy, meet_on_cpu, on_gpu, warm_up
from jobs import LONG, caught, die, line_of, verdict_of


def read_a_sum(group=None):
    return all_reduce(group).tolist()


def run_python_until_told():
    """The error is raised in a thread only when that runs Python."""
    while True:
        time.sleep(0.01)


def meet_until_told():
    while True:
        meet_on_cpu()


def fails_behind_a_pending_call(rank):
    identify_gpu()
    on_gpu([1, 2])[on_gpu([0], torch.int64)]  # Later, loading that kernel would wait for the pending call.
    work = dist.all_reduce(on_gpu([1] * 4), async_op=True)
    work.wait()
    torch.cuda.synchronize()
    tensor = on_gpu([1] * 4)
    meet_on_cpu()
    if rank == 1:
        dist.all_reduce(tensor, async_op=True)  # The others never make it, so it stays pending.
        trip_an_assert()
    return caught(run_python_until_told if rank == 1 else meet_on_cpu)


def test_an_error_that_only_polling_finds_reaches_all_ranks(gpus):
    message = verdict_of(gpus.run(fails_behind_a_pending_call, 3), "raised", (1,))
    assert message.startswith(f"rank 1 had a CUDA error: {ASSERT}")
    assert_names_gpu(message)


def catches_it_at_a_launch(rank, peers_use_another_group):
    identify_gpu()
    other = dist.new_group()
    warm_up(other)
    tensor = on_gpu([1] * 4)
    meet_on_cpu()
    if rank != 1:
        return read_a_sum(other if peers_use_another_group else None)
    break_gpu()
    with pytest.raises(torch.AcceleratorError, match=ASSERT):
        dist.all_reduce(tensor)
    return time.sleep(LONG)


@pytest.mark.parametrize("peers_use_another_group", [False, True])
@pytest.mark.parametrize("hosts", ["", "aba"])
def test_peers_are_told_although_the_rank_catches_the_error_and_sleeps(gpus, hosts, peers_use_another_group):
    outcomes = gpus.run(catches_it_at_a_launch, 3, peers_use_another_group, ranks=[0, 2], hosts=hosts)
    message = verdict_of(outcomes, "raised", (1,))
    assert ASSERT in message
    assert_names_gpu(message, "host-b" if hosts else None)


def calls_much_later(rank):
    used_later, on_cpu = dist.new_group(), dist.new_group()
    warm_up(used_later)
    warm_up(on_cpu)
    tensor = on_gpu([1] * 4)
    meet_on_cpu()
    if rank == 1:
        break_gpu()
        with pytest.raises(torch.AcceleratorError):
            dist.all_reduce(tensor)
    caught(meet_until_told)
    dist.all_reduce(count := torch.ones(1), group=on_cpu)
    assert count.tolist() == [2]
    return time.sleep(LONG) if rank == 1 else read_a_sum(used_later)


@pytest.mark.parametrize("hosts", ["", "ab"])
def test_other_groups_serve_cpu_calls_until_a_cuda_call_needs_the_rank(gpus, hosts):
    assert ASSERT in verdict_of(gpus.run(calls_much_later, 2, ranks=[0], hosts=hosts), "raised", (1,))


def read_after_an_assert():
    tensor = on_gpu([1])
    trip_an_assert()
    tensor.item()


def meets_it_in_its_own_code(rank, what, has_finally):
    identify_gpu()
    if rank == 0:
        return read_a_sum()
    try:
        (allocate_too_much if what == "memory" else read_after_an_assert)()
    finally:
        if has_finally:
            dist.destroy_process_group()
    return None


@pytest.mark.parametrize(
    ("what", "has_finally", "headline"),
    [
        ("assert", False, f"rank 1 had a CUDA error: {ASSERT}"),
        ("assert", True, f"rank 1 had a CUDA error: {ASSERT}"),
        ("memory", False, "rank 1 ran out of memory on its GPU"),
    ],
)
@pytest.mark.full_exit
def test_an_error_in_the_programs_own_code_names_the_gpu(gpus, what, has_finally, headline):
    message = verdict_of(gpus.run(meets_it_in_its_own_code, 2, what, has_finally, ranks=[0]), "raised", (1,))
    assert message.startswith(headline)
    assert line_of(meets_it_in_its_own_code, "allocate_too_much") in message
    assert_names_gpu(message)


def aborts_in_native_code(rank):
    identify_gpu()
    if rank == 0:
        return read_a_sum()
    await_gpu_on_record()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return os.abort()


def test_a_rank_that_aborts_is_named_with_its_gpu(gpus):
    assert_names_gpu(verdict_of(gpus.run(aborts_in_native_code, 2, ranks=[0]), "died", (1,)))


def recovers_from_out_of_memory(rank):
    identify_gpu()
    tensor = on_gpu([1] * 4)
    keep_stream_busy(0.1)
    dist.all_reduce(tensor)
    if rank == 1:
        with pytest.raises(torch.OutOfMemoryError):
            allocate_too_much()
    return tensor.tolist(), read_a_sum()


def test_running_out_of_memory_and_going_on_is_no_fault(gpus):
    assert gpus.succeed(recovers_from_out_of_memory, 2) == [([2] * 4, [2] * 4)] * 2


def trips_over_garbage(rank):
    survivors = dist.new_group([0, 1])
    if rank == 2:
        meet_on_cpu()
        die()
    warm_up(survivors)
    tensor = on_gpu([1] * 4)
    caught(lambda: meet_on_cpu() or read_a_sum())
    dist.all_reduce(torch.zeros(1), group=survivors)
    if rank == 0:
        return read_a_sum(survivors)
    break_gpu()
    with pytest.raises(torch.AcceleratorError):
        dist.all_reduce(tensor, group=survivors)
    return time.sleep(LONG)


def test_a_victim_whose_gpu_fails_after_the_verdict_is_not_blamed(gpus):
    verdict_of(gpus.run(trips_over_garbage, 3, ranks=[0]), "died", (2,))
