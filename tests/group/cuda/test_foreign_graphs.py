"""Graphs that are captured and launched through CUDA's own API, where no patch of torch sees them."""

import os
import time

import cuda_double
import pytest
import torch
import torch.distributed as dist
from gpu_jobs import GPU, all_reduce, keep_stream_busy, meet_on_cpu, on_gpu, warm_up
from jobs import die, is_running, until, verdict_of


def captured(calls):
    graph = cuda_double.RawGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.begin()
        calls()
        graph.end()
    return graph


def captures_while_a_call_is_pending(rank):
    if rank == 1:
        meet_on_cpu()
    work = dist.all_reduce(earlier := on_gpu([1]), async_op=True)
    all_reduce()

    def calls():
        if rank == 0:
            time.sleep(0.5)  # The watchdog has its rounds meanwhile.
            assert not work.is_completed()
            meet_on_cpu()
        dist.all_reduce(tensor)

    tensor = on_gpu([1])
    graph = captured(calls)
    work.wait()
    graph.launch()
    graph.launch()
    warm_up()
    graph.reset()
    return earlier.item(), tensor.item()


def test_polling_does_not_ruin_the_capture(gpus):
    assert gpus.succeed(captures_while_a_call_is_pending, 2) == [(2, 4)] * 2


def launches_without_its_peer(rank, how):
    tensor = on_gpu([1])
    graph = captured(lambda: dist.all_reduce(tensor))
    meet_on_cpu()
    try:
        if rank == 1:
            die() if how == "died" else 1 / 0
        graph.launch()
        return tensor.item()
    finally:
        graph.reset()


@pytest.mark.parametrize("how", ["died", "raised"])
def test_a_launch_that_waits_for_a_failed_rank_gets_the_verdict(gpus, how):
    verdict_of(gpus.run(launches_without_its_peer, 2, how, ranks=[0]), how, (1,))


def calls_another_group_behind_it(rank):
    first, second = dist.new_group([0, 2]), dist.new_group([0, 1])
    tensor = on_gpu([1])
    for group in {0: [first, second], 1: [second], 2: [first]}[rank]:
        warm_up(group)
    graph = captured(lambda: rank != 1 and dist.all_reduce(tensor, group=first))
    if rank != 2:
        graph.launch()
        dist.all_reduce(tensor, group=second)
    try:
        meet_on_cpu()
        return die() if rank == 2 else tensor.item()
    finally:
        graph.reset()


def test_calls_behind_a_failed_launch_fail_too(gpus):
    verdict_of(gpus.run(calls_another_group_behind_it, 3, ranks=[0, 1]), "died", (2,))


def outlives_its_peer(rank, ends_in_except):
    dist.all_gather_object(pids := [0, 0], os.getpid())
    tensor = on_gpu([1])
    graph = captured(lambda: dist.all_reduce(tensor))
    graph.launch()
    result = tensor.item()
    graph.reset()
    if rank == 0:
        until(lambda: not is_running(pids[1]))
        time.sleep(1.5)  # A verdict would come meanwhile.
    elif ends_in_except:
        try:
            next(iter([]))
        except StopIteration:
            dist.destroy_process_group()
    return result


@pytest.mark.parametrize("ends_in_except", [False, True])
def test_a_peer_that_ends_well_is_no_fault(gpus, ends_in_except):
    outcomes = gpus.run(outlives_its_peer, 2, ends_in_except)
    assert [(outcome.exit_code, outcome.value) for outcome in outcomes] == [(0, 2)] * 2, gpus.output_so_far()


def sends_from_a_graph(rank):
    def calls(seconds):
        if rank == 0:
            keep_stream_busy(seconds)
        (dist.send, dist.recv)[rank](tensor, 1 - rank)
        dist.all_reduce(tensor)

    tensor, graph = on_gpu([0]), torch.cuda.CUDAGraph()
    calls(0)
    if rank == 0:
        with torch.cuda.graph(graph):
            calls(3)
    graph.replay() if rank == 0 else calls(0)
    (dist.send, dist.recv)[rank](tensor, 1 - rank)
    result = tensor.item()
    graph.reset()
    return result


def test_a_receive_whose_send_has_no_record_is_no_deadlock(gpus):
    assert gpus.succeed(sends_from_a_graph, 2, init={"device_id": GPU}) == [0, 0]
