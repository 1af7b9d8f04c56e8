"""Errors of CUDA and NCCL that only the double can raise at will."""

import contextlib
import os
import threading
import time

import cuda_double
import nccl_double
import nccl_group
import pytest
import torch
import torch.distributed as dist
from faulty_gpus import ASSERT, OUT_OF_MEMORY, assert_names_gpu, identify_gpu
from gpu_jobs import GPU, all_reduce, meet_on_cpu, on_gpu, warm_up
from jobs import LONG, caught, is_running, until, verdict_of

from hangless.rank._job import running_jobs

NCCL_OUT_OF_MEMORY = (
    "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error (run with NCCL_DEBUG=INFO for details), "
    "NCCL version 2.28.9\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
    "Failed to CUDA calloc 6291456 bytes"
)
NCCL_LOST_A_PEER = (
    "NCCL error in: NCCLUtils.cpp:94, remote process exited or there was a network error, "
    "NCCL version 2.28.9\nncclRemoteError: A call failed possibly due to a network error"
)


def read_a_sum(group=None):
    return all_reduce(group).tolist()


def raise_once(owner, method, error):
    original = getattr(owner, method)

    def fail(*_, **__):
        setattr(owner, method, original)
        raise error

    setattr(owner, method, fail)


def cannot_connect(rank):
    identify_gpu()
    other = dist.new_group()
    if rank == 1:
        raise_once(nccl_double.Backend, "meet", dist.DistBackendError(NCCL_OUT_OF_MEMORY))
        with pytest.raises(dist.DistBackendError, match="calloc"):
            all_reduce(other)
    error = caught(lambda: dist.barrier(other) if rank else read_a_sum(other))
    warm_up()
    return error


def test_nccl_without_memory_to_connect_fails_only_that_group(gpus):
    message = verdict_of(gpus.run(cannot_connect, 2), "raised", (1,))
    assert message.startswith("rank 1 ran out of memory on its GPU") and "6291456 bytes" in message
    assert_names_gpu(message)


def cannot_connect_at_the_start(rank, world_size, init_method):
    if rank == 1:
        raise_once(nccl_double.Backend, "meet", dist.DistBackendError(NCCL_OUT_OF_MEMORY))
    place = {"init_method": init_method, "rank": rank, "world_size": world_size}
    try:
        dist.init_process_group("hangless", device_id=GPU, **place)
    except dist.DistBackendError as error:
        return time.sleep(LONG) if rank == 1 else error
    return None


def test_nccl_without_memory_in_init_process_group_is_that_ranks_fault(gpus):
    message = verdict_of(gpus.run(cannot_connect_at_the_start, 2, init=None, ranks=[0]), "raised", (1,))
    assert "ran out of memory" in message and "cuda:0" in message


def retries_a_launch(rank):
    if rank == 1:
        raise_once(nccl_group.Group, "allreduce", torch.OutOfMemoryError(OUT_OF_MEMORY))
        with pytest.raises(torch.OutOfMemoryError):
            all_reduce()
    return read_a_sum(), running_jobs()[0].context.gpus.faults


def test_running_out_of_memory_in_a_launch_is_no_fault(gpus):
    assert gpus.succeed(retries_a_launch, 2) == [([2] * 4, ())] * 2


def loses_a_connection(rank):
    if rank == 1:
        raise_once(nccl_group.Group, "_launch", dist.DistBackendError(NCCL_LOST_A_PEER))
    return read_a_sum()


def test_an_error_that_only_shows_a_lost_peer_blames_no_rank(gpus):
    verdict_of(gpus.run(loses_a_connection, 2), "transport", ())


def fails_while_the_host_waits(rank, where):
    if rank == 0:
        return caught(lambda: dist.recv(torch.zeros(1), 1))
    work = dist.all_reduce(on_gpu([1] * 4), async_op=True)
    if where == "wait":
        cuda_double.device.error = ASSERT
        with pytest.raises(torch.AcceleratorError):
            work.wait()
        return caught(lambda: dist.recv(torch.zeros(1), 0))
    threading.Timer(0.1, setattr, (cuda_double.device, "error", ASSERT)).start()
    return caught(lambda: dist.barrier(device_ids=[0]))


@pytest.mark.parametrize("where", ["wait", "barrier"])
def test_the_faulty_rank_does_not_hang(gpus, where):
    assert ASSERT in verdict_of(gpus.run(fails_while_the_host_waits, 2, where), "raised", (1,))


def fails_with_a_side_group(rank, world_size, init_method):
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    warm_up()
    store = dist.PrefixStore("side", dist.FileStore(init_method.removeprefix("file://") + "-side"))
    side, _ = dist.distributed_c10d._new_process_group_helper(
        world_size, rank, [], "hangless", store, group_name="side", timeout=dist.default_pg_timeout
    )
    side.allreduce([tensor := on_gpu([1] * 4)]).wait()
    assert tensor.tolist() == [2] * 4
    meet_on_cpu()
    if rank == 0:
        return caught(lambda: side.allreduce([tensor]).wait() and tensor.tolist())
    cuda_double.device.error = ASSERT
    with pytest.raises(torch.AcceleratorError):
        dist.all_reduce(tensor)
    return time.sleep(LONG)


def test_the_other_jobs_of_the_process_are_told_too(gpus):
    [outcome] = gpus.run(fails_with_a_side_group, 2, init=None, ranks=[0])
    assert outcome.value.verdict.cause == "raised" and ASSERT in str(outcome.value), outcome.traceback


def skips_the_batch(rank):
    if rank == 1:
        raise_once(nccl_group.Group, "allreduce", dist.DistBackendError(NCCL_OUT_OF_MEMORY))
    sums = []
    for step in range(3):
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(tensor := on_gpu([10**step] * 4))
            sums.append(tensor.tolist())
    return sums, caught(all_reduce).verdict.culprits


def test_a_rank_that_goes_on_after_a_fault_pairs_no_call_with_the_wrong_one(gpus):
    assert [outcome.value for outcome in gpus.run(skips_the_batch, 2)] == [([], (1,))] * 2


def calls_after_a_peer_has_left(rank, is_at_launch):
    tensor = on_gpu([1] * 4)
    pids = [0] * 3
    dist.all_gather_object(pids, os.getpid())
    if rank == 2:
        return None
    until(lambda: not is_running(pids[2]))
    if rank == 0:
        until(lambda: not is_running(pids[1]))
        return caught(read_a_sum)
    if is_at_launch:
        error = dist.DistBackendError("NCCL error: Cuda failure 1 'invalid argument'")
        raise_once(nccl_group.Group, "allreduce", error)
    try:
        dist.all_reduce(tensor)
        cuda_double.device.error = "Invalid access of peer GPU memory over nvlink or a hardware error"
        return tensor.tolist()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("is_at_launch", [True, False])
def test_an_error_in_a_call_that_needed_a_rank_which_had_left_is_that_ranks_fault(gpus, is_at_launch):
    verdict_of(gpus.run(calls_after_a_peer_has_left, 3, is_at_launch, ranks=[0]), "exited", (2,))
