"""Which threads enter NCCL, on which GPU, and what an abort does about them. Only the double can tell."""

import os
import threading
import time
import warnings

import cuda_double
import nccl_double
import nccl_group
import pytest
import torch
import torch.distributed as dist
from gpu_jobs import GPU, all_reduce, keep_stream_busy, meet_on_cpu, on_gpu, set_timeout, warm_up
from jobs import LONG, caught, die, until, verdict_of

import hangless

both_generations = pytest.mark.parametrize("generation", ["older", "rewritten"])
BOUND = {"device_id": GPU}


def first_calls(rank):
    threads = set()
    launch = nccl_group.Group._launch

    def noted(self, kernel, outputs, *args):
        if any(output.numel() for output in outputs if torch.is_tensor(output)):
            threads.add(threading.current_thread().name)
        return launch(self, kernel, outputs, *args)

    nccl_group.Group._launch = noted
    dist.all_gather([on_gpu([0]), on_gpu([0])], on_gpu([rank]))
    dist.broadcast(on_gpu([1] * 1000), 0)
    warm_up()
    return threads


@both_generations
@pytest.mark.parametrize("init", [{}, BOUND], ids=["unbound", "bound"])
def test_first_collectives_run_on_the_callers_thread_and_so_in_its_memory_pool(gpus, init):
    assert gpus.succeed(first_calls, 2, warm=False, init=init) == [{"MainThread"}] * 2


def stuck_inside(rank, can_revoke=True):
    if not can_revoke:
        del nccl_double.functions["ncclCommRevoke"]
    if rank == 1:
        time.sleep(LONG)
    caught(all_reduce)
    [backend] = nccl_double.backends
    until(lambda: "abort" in backend.ended_by)
    return backend.ended_by


@both_generations
def test_a_thread_inside_nccl_is_let_out_before_the_communicator_is_freed(gpus):
    [outcome] = gpus.run(stuck_inside, 2, ranks=[0], warm=False, init=BOUND, timeout=0.5)
    assert outcome.value == ["revoke", "abort"], outcome.output


def stuck_inside_nonblocking(rank, size, init_method):
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    dist.init_process_group("hangless", init_method, rank=rank, world_size=size, pg_options=options, **BOUND)
    set_timeout(0.5)
    return stuck_inside(rank)


def test_a_nonblocking_communicator_needs_no_revoke(gpus):
    [outcome] = gpus.run(stuck_inside_nonblocking, 2, ranks=[0], init=None)
    assert outcome.value == ["abort"], outcome.output


def stuck_in_a_split(rank):
    if rank == 1:
        nccl_double.Backend.perform_nocolor_split = lambda *_: die()
    error = caught(hangless.split_group, [[0]])
    until(lambda: nccl_double.backends[0].ended_by == ["revoke"])
    return error


@both_generations
def test_a_parent_that_is_stuck_in_a_split_is_revoked(gpus):
    verdict_of(gpus.run(stuck_in_a_split, 2, ranks=[0], init=BOUND), "died", (1,))


def waits_for_a_call_that_nccl_gave_up(rank):
    [backend] = nccl_double.backends
    backend.link.is_cut = True
    work = dist.all_reduce(on_gpu([1]), async_op=True)
    backend.error = nccl_double.ErrorType.COMM_ERROR
    aborted_by, abort = [], backend.abort
    backend.abort = lambda: (aborted_by.append(threading.current_thread().name), abort())
    caught(lambda: (work.is_completed(), work.wait()))
    return until(lambda: aborted_by)


@pytest.mark.parametrize("generation", ["older"])
def test_a_wait_for_a_failed_call_leaves_the_abort_to_us(gpus):
    outcomes = gpus.run(waits_for_a_call_that_nccl_gave_up, 2)
    assert [outcome.value for outcome in outcomes] == [["hangless-nccl-closer"]] * 2, gpus.output_so_far()


@pytest.mark.full_exit
def test_a_main_thread_that_nothing_can_let_out_ends_the_process_with_the_verdict(gpus):
    [outcome] = gpus.run(
        stuck_inside, 2, False, ranks=[0], warm=False, init=BOUND, timeout=0.5, abort_timeout=0.3
    )
    assert outcome.exit_code == 1, outcome.output
    assert "hangless: ending rank 0" in outcome.output and "rank 1 " in outcome.output


def stuck_inside_with_a_graph(rank):
    [backend] = nccl_double.backends
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        all_reduce()
    if rank == 1:
        time.sleep(LONG)
    backend.has_transports = False
    backend.link.meet = lambda *_, **__: backend.link.hang_unless(False)
    caught(all_reduce)
    dist.destroy_process_group()
    return backend.ended_by


def test_a_revoked_communicator_that_a_graph_may_use_is_never_freed(gpus):
    [outcome] = gpus.run(stuck_inside_with_a_graph, 2, ranks=[0], timeout=0.5)
    assert outcome.value == ["revoke"], outcome.output


def connects_to_a_lost_peer(rank):
    if rank == 1:
        time.sleep(LONG)
    tensor = all_reduce()
    error = caught(dist.recv, on_gpu([0]), 1)
    tensor.tolist()  # The revoke has freed the stream.
    dist.destroy_process_group()
    assert nccl_double.backends[0].ended_by == ["revoke"]
    return error


@pytest.mark.full_exit
@pytest.mark.parametrize("generation", ["older"])
def test_a_pair_that_never_connects_holds_up_neither_the_caller_nor_the_streams(gpus):
    [outcome] = gpus.run(connects_to_a_lost_peer, 2, ranks=[0], timeout=0.5, abort_timeout=LONG)
    verdict_of([outcome], "absent", (1,))
    assert outcome.exit_code == 0, outcome.output


def crosses_first_calls(rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: 1 - 2 * rank]:
        all_reduce(group, async_op=True)


@pytest.mark.parametrize("init", [{}, BOUND], ids=["unbound", "bound"])
def test_first_calls_on_two_groups_in_different_orders_are_a_deadlock(gpus, init):
    verdict_of(gpus.run(crosses_first_calls, 2, init=init), "deadlock", ())


def uses_another_gpu(rank, size, init_method, has_used_one):
    cuda_double.device.count = 4
    os.environ["LOCAL_RANK"] = str(rank + 2)
    warnings.simplefilter("ignore")  # Torch advises `device_id`.
    dist.init_process_group("nccl", init_method=init_method, rank=rank, world_size=size)
    if has_used_one:
        dist.all_reduce(torch.zeros(1, device="cuda:3"))
    nccl_group.gpus_used.clear()
    dist.barrier()
    dist.group.WORLD.barrier().wait()
    dist.destroy_process_group()
    return nccl_group.gpus_used


@pytest.mark.integration
@pytest.mark.parametrize(
    ("generation", "has_used_one", "expected"),
    [("older", True, [3, 3]), ("older", False, [0, 1]), ("rewritten", False, [2, 3])],
)
def test_a_barrier_runs_on_the_gpu_that_stock_nccl_would_pick(gpus, has_used_one, expected):
    used = gpus.succeed(uses_another_gpu, 2, has_used_one, init=None, env={"HANGLESS_TAKEOVER": "nccl"})
    assert used == [[gpu, gpu] for gpu in expected]


def shrinks_a_takeover(rank, size, init_method):
    cuda_double.device.count = 3
    warnings.simplefilter("ignore")
    dist.init_process_group("nccl", init_method=init_method, rank=rank, world_size=size)
    tensor = torch.zeros(1, device=f"cuda:{rank}")
    dist.all_reduce(tensor)
    tensor.item()
    meet_on_cpu()
    if rank == 1:
        die()
    caught(lambda: (dist.all_reduce(tensor), tensor.item()))
    nccl_group.gpus_used.clear()
    hangless.shrink()
    dist.barrier()
    return nccl_group.gpus_used


def test_after_a_shrink_a_rank_keeps_to_its_own_gpu(gpus):
    outcomes = gpus.run(shrinks_a_takeover, 3, ranks=[0, 2], init=None, env={"HANGLESS_TAKEOVER": "nccl"})
    assert [outcome.value for outcome in outcomes] == [[0], [2]], gpus.output_so_far()


def uses_two_gpus(rank):
    first, second = (torch.zeros(4, device=f"cuda:{gpu}") for gpu in (0, 1))
    for _ in range(3):
        keep_stream_busy(0.05)
        work = dist.all_reduce(first, async_op=True)
        dist.all_reduce(second)
        work.wait()
        until(dist.group.WORLD._is_idle)
        for _ in range(3):
            dist.all_reduce(second)
    return second.tolist()


def test_one_group_may_use_two_gpus(gpus):
    assert gpus.succeed(uses_two_gpus, 1) == [[0] * 4]


def is_interrupted_in_a_batch(rank):
    start = nccl_group.Group._start_coalescing

    def interrupted(self, device):
        start(self, device)
        raise KeyboardInterrupt  # Python delivers it as the call returns.

    nccl_group.Group._start_coalescing = interrupted
    with pytest.raises(KeyboardInterrupt), dist._coalescing_manager(device=GPU):
        dist.all_reduce(on_gpu([1]))
    return nccl_group.calls[-2:]


def test_an_interruption_leaves_no_group_of_calls_open_in_nccl(gpus):
    [outcome] = gpus.run(is_interrupted_in_a_batch, 1)
    assert outcome.value == ["_start_coalescing", "_end_coalescing"], outcome.output


def is_refused_behind_an_early_receive(rank):
    if rank == 0:
        work = dist.irecv(tensor := on_gpu([0]), 1)
        with pytest.raises(ValueError, match="contiguous"):
            dist.irecv(on_gpu([0] * 4)[::2], 2)
        time.sleep(2)  # Longer than the timeout, which must not run while nobody needs the receive.
    set_timeout(LONG)
    meet_on_cpu()
    if rank == 1:
        dist.send(tensor := on_gpu([7]), 0)
    if rank == 0:
        work.wait()
    return rank < 2 and tensor.item()


def test_a_refused_first_call_leaves_earlier_ones_as_they_were(gpus):
    assert gpus.succeed(is_refused_behind_an_early_receive, 3, init=BOUND, timeout=1) == [7, 7, False]
