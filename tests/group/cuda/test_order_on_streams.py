"""Which orders of asynchronous CUDA calls are deadlocks. These scenarios also run on a real GPU."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from gpu_jobs import GPU, is_double, keep_stream_busy, meet_on_cpu, on_gpu, warm_up
from jobs import LONG, caught, die, line_of, verdict_of
from next_steps import assert_ends_with_next_step

from hangless.diagnosis.model._stream_waits import STREAM_SETTLE_DELAY

LONGER_THAN_A_PROOF = STREAM_SETTLE_DELAY + 1


def connect_all_pairs(rank):
    """NCCL's first message between two ranks blocks the host, which would be a different deadlock."""
    for source in range(dist.get_world_size()):
        for target in range(dist.get_world_size()):
            if source != target and rank in (source, target):
                (dist.send if rank == source else dist.recv)(on_gpu([0]), source + target - rank)
    torch.cuda.synchronize()
    meet_on_cpu()


def receives_first(rank, how):
    connect_all_pairs(rank)
    received, sent = on_gpu([0]), on_gpu([1])
    receive = dist.irecv(received, 1 - rank)
    send = dist.isend(sent, 1 - rank)
    if how == "waits for both":
        receive.wait()
        send.wait()
    elif how == "blocks on the send":
        send.wait(timedelta(seconds=LONG))
    torch.cuda.synchronize()


@pytest.mark.parametrize("how", ["waits for both", "blocks on the send", "only synchronises"])
def test_unbatched_receives_before_the_sends_are_a_deadlock(gpus, how):
    message = verdict_of(gpus.run(receives_first, 2, how), "deadlock", ())
    assert line_of(receives_first, "dist.irecv") in message
    assert line_of(receives_first, "dist.isend") in message
    assert message.startswith("deadlock: ranks 0-1 wait for each other") and "batch_isend_irecv" in message
    assert_ends_with_next_step(message)


def exchanges_with_neighbours(rank, sources, pause=0.0):
    connect_all_pairs(rank)
    size = dist.get_world_size()
    received, sent = [on_gpu([0]) for _ in sources], on_gpu([rank])
    works = [dist.irecv(tensor, (rank + step) % size) for tensor, step in zip(received, sources, strict=True)]
    keep_stream_busy(pause)
    works += [dist.isend(sent, (rank - step) % size) for step in sources]
    for work in works:
        work.wait()
    return [tensor.item() for tensor in received]


def test_receives_from_both_neighbours_before_the_sends_are_a_deadlock(gpus):
    verdict_of(gpus.run(exchanges_with_neighbours, 3, [1, -1]), "deadlock", ())


def test_a_ring_deadlocks_if_all_pairs_share_one_stream(gpus):
    verdict_of(gpus.run(exchanges_with_neighbours, 3, [1], init={"device_id": GPU}), "deadlock", ())


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="its NCCL backend has one stream for all pairs")
def test_a_ring_runs_if_each_pair_has_its_own_stream(gpus):
    assert gpus.succeed(exchanges_with_neighbours, 3, [1], LONGER_THAN_A_PROOF) == [[1], [2], [0]]


def one_side_sends_first(rank):
    connect_all_pairs(rank)
    received, sent = on_gpu([0]), on_gpu([rank + 1])
    if rank == 0:
        works = [dist.irecv(received, 1), dist.isend(sent, 1)]
    else:
        keep_stream_busy(LONGER_THAN_A_PROOF)
        works = [dist.isend(sent, 0), dist.irecv(received, 0)]
    for work in works:
        work.wait()
    return received.item()


def test_a_slow_peer_that_sends_first_is_no_deadlock(gpus):
    assert gpus.succeed(one_side_sends_first, 2) == [2, 1]


def polls_the_second_receive(rank):
    connect_all_pairs(rank)
    if rank == 1:
        meet_on_cpu()
        die()
    _, second = [dist.irecv(tensor, 1) for tensor in (on_gpu([0]), on_gpu([0]))]

    def poll():
        meet_on_cpu()
        while not second.is_completed():
            time.sleep(0.01)
        second.wait()

    return caught(poll)


def test_a_call_behind_one_that_nobody_waits_for_hears_of_a_death(gpus):
    verdict_of(gpus.run(polls_the_second_receive, 2, ranks=[0]), "died", (1,))


def takes_futures(rank, what_is_slow):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        warm_up(group)
    tensors = [on_gpu([1]), on_gpu([1])]
    first, second = groups[:: 1 - 2 * rank]
    futures = [dist.all_reduce(tensors[0], group=first, async_op=True).get_future()]
    (keep_stream_busy if what_is_slow == "kernel" else time.sleep)(LONGER_THAN_A_PROOF)
    futures.append(dist.all_reduce(tensors[1], group=second, async_op=True).get_future())
    torch.futures.wait_all(futures)
    if is_double():  # Its futures order no stream.
        torch.cuda.synchronize()
    return [tensor.item() for tensor in tensors]


@pytest.mark.parametrize("what_is_slow", ["kernel", "host"])
def test_taking_a_future_holds_up_no_later_call(gpus, what_is_slow):
    assert gpus.succeed(takes_futures, 2, what_is_slow) == [[2, 2]] * 2


def waits_for_a_number(rank):
    work = dist.all_reduce(tensor := on_gpu([1]), async_op=True)
    with pytest.raises(TypeError, match=r"timedelta\(seconds=5\)"):
        work.wait(5)
    assert work.wait(60.0)
    return tensor.item()


def test_a_wait_on_a_gpu_asks_for_a_timedelta(gpus):
    assert gpus.succeed(waits_for_a_number, 2) == [2, 2]
