"""Calls in CUDA graphs. These scenarios also run on a real GPU."""

import time

import pytest
import torch
import torch.distributed as dist
from gpu_jobs import GPU, keep_stream_busy, meet_on_cpu, on_gpu, set_timeout, warm_up
from jobs import LIMIT, LONG, caught, die, line_of, until, verdict_of


def step(tensor):
    dist.all_reduce(tensor)
    dist.broadcast(tensor, 0)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True).wait()


def captured(calls, *args):
    """A graph of these calls, after one plain run of them: NCCL cannot connect during a capture."""
    calls(*args)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls(*args)
    return graph


def replays_without_the_last_rank(rank, how):
    graph = captured(step, tensor := on_gpu([1]))
    graph.replay()
    assert tensor.item() == dist.get_world_size() ** 2
    meet_on_cpu()
    set_timeout(1 if how == "absent" else LONG)
    if rank == dist.get_world_size() - 1:
        {"died": die, "absent": lambda: time.sleep(LONG), "raised": lambda: 1 / 0}[how]()
    error = caught(lambda: (graph.replay(), tensor.item()))
    assert caught(graph.replay).verdict == error.verdict
    assert on_gpu([5]).item() == 5
    graph.reset()
    return error


@pytest.mark.parametrize("how", [pytest.param("died", marks=pytest.mark.integration), "absent", "raised"])
def test_a_replay_that_waits_for_a_lost_rank_gets_the_verdict(gpus, how):
    outcomes = gpus.run(replays_without_the_last_rank, 3, how, ranks=[0, 1], abort_timeout=gpus.abort_timeout)
    message = verdict_of(outcomes, how, (2,))
    assert line_of(replays_without_the_last_rank, "error = caught") in message


def replays_between_plain_calls(rank):
    graph = captured(step, tensor := on_gpu([1]))
    for _ in range(5):
        graph.replay()
        warm_up()
    until(dist.group.WORLD._is_idle)
    graph.reset()
    return tensor.item(), dist.group.WORLD._group.cuda.comm.completed


def test_a_replay_counts_as_all_of_its_collectives(gpus):
    assert gpus.succeed(replays_between_plain_calls, 2) == [(64, 1 + 3 + 5 * 4)] * 2


def replays_behind_a_kernel(rank):
    graph = captured(step, tensor := on_gpu([1]))
    meet_on_cpu()
    set_timeout(1)
    if rank == 1:
        keep_stream_busy(LIMIT)
    try:
        graph.replay()
        return tensor.item()
    finally:
        graph.reset()


def test_a_replay_that_is_stuck_behind_a_kernel_is_told_from_an_absent_host(gpus):
    verdict_of(gpus.run(replays_behind_a_kernel, 2, ranks=[0]), "frozen", (1,))


def replays_other_calls(rank):
    tensor = on_gpu([1])
    sums = captured(dist.all_reduce, tensor)
    maxima = captured(dist.all_reduce, tensor, dist.ReduceOp.MAX)
    try:
        (maxima if rank == 2 else sums).replay()
        while True:
            sums.replay()
            tensor.item()
            time.sleep(0.05)
    finally:
        sums.reset()
        maxima.reset()


def test_ranks_that_replay_different_graphs_are_a_mismatch(gpus):
    verdict_of(gpus.run(replays_other_calls, 3), "mismatch", (2,))


def replays_two_groups(rank, how):
    """Rank 1 needs only rank 0, whose graph first needs rank 2."""
    first, second = dist.new_group([0, 2]), dist.new_group([0, 1])
    own_groups = {0: [first, second], 1: [second], 2: [first]}[rank]
    tensor = on_gpu([1])
    graph = captured(lambda: [dist.all_reduce(tensor, group=group) for group in own_groups])
    meet_on_cpu()
    for group in own_groups:
        set_timeout(1 if how == "absent" else LONG, group)
    if rank == 2:
        die() if how == "died" else time.sleep(LONG)
    try:
        graph.replay()
        return tensor.item()
    finally:
        graph.reset()


@pytest.mark.parametrize("how", ["died", "absent"])
def test_a_replay_that_fails_in_one_group_passes_no_garbage_to_another(gpus, how):
    verdict_of(gpus.run(replays_two_groups, 3, how, ranks=[0, 1]), how, (2,))


def exchange(rank, sent, received):
    batch = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


def replays_messages(rank):
    graph = captured(exchange, rank, on_gpu([rank]), received := on_gpu([0]))
    graph.replay()
    assert received.item() == 1 - rank
    meet_on_cpu()
    if rank == 1:
        die()
    try:
        graph.replay()
        return received.item()
    finally:
        graph.reset()


def test_a_replay_of_sends_and_receives_ends_when_a_member_dies(gpus):
    verdict_of(gpus.run(replays_messages, 2, ranks=[0], init={"device_id": GPU}), "died", (1,))


def computes_long_after_its_calls(rank):
    def calls(tensor, seconds):
        dist.all_reduce(tensor)
        exchange(rank, tensor, received)
        keep_stream_busy(seconds.pop())

    received = on_gpu([0])
    graph = captured(calls, on_gpu([1]), [0.001 if rank else 2.5, 0.001])
    graph.replay()
    result = received.item()
    graph.reset()
    return result


def test_a_replay_may_outlast_a_peer_that_has_finished(gpus):
    assert gpus.succeed(computes_long_after_its_calls, 2, init={"device_id": GPU}) == [4, 4]


def captures_anew(rank):
    graph = captured(step, tensor := on_gpu([1]))
    graph.reset()
    with torch.cuda.graph(graph):
        keep_stream_busy(0.001)
    if rank == 0:
        graph.replay()
    warm_up()
    until(dist.group.WORLD._is_idle)
    graph.reset()
    return tensor.item(), dist.group.WORLD._group.cuda.comm.issued


def test_a_graph_that_is_captured_anew_forgets_its_calls(gpus):
    assert gpus.succeed(captures_anew, 2) == [(2, 5)] * 2
