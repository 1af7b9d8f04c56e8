"""The main scenarios of tests/watch/test_watched_nccl.py, on stock NCCL with all ranks on one GPU."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from gpu_jobs import GPU, keep_stream_busy, on_gpu, share_one_gpu, warm_up
from jobs import LIMIT, LONG, die, line_of
from watched_jobs import own_monitor, set_timeout

from hangless.compat._cuda import has_gpus
from hangless.compat._recorder import backend_names, recorder_named

pytestmark = [pytest.mark.gpu, pytest.mark.full_exit]

TIMEOUT = 3
# Up to torch 2.14 "nccl" is the older backend. After that, this variable chooses it.
OLDER = {"TORCH_DIST_USE_NCCL2": "0"}
TIMED = OLDER | {"TORCH_NCCL_ENABLE_TIMING": "1"}
DEFAULT = {}
on_each_backend = pytest.mark.parametrize(
    "env",
    [pytest.param(DEFAULT, id="default")]
    + [pytest.param(OLDER, id="older")] * hasattr(torch._C._distributed_c10d, "ProcessGroupNCCL2"),
)


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not has_gpus():
        pytest.skip("needs a GPU, and a build of torch with NCCL")


def on_nccl(rank, world_size, init_method, env, scenario, *args):
    os.environ.update(env)
    share_one_gpu(rank)
    dist.init_process_group("nccl", init_method, timedelta(seconds=LONG), world_size, rank, device_id=GPU)
    # The first use of a kernel loads it, which may wait for the GPU.
    keep_stream_busy(0.001)
    warm_up()
    result = scenario(rank, *args)
    torch.cuda.synchronize()
    dist.destroy_process_group()
    return result


def fail(watched, cause, culprits, size, env, *scenario):
    return watched.fail(cause, culprits, on_nccl, size, env, *scenario, init=False)


def succeed(watched, env, *scenario, **settings):
    values = watched.succeed(on_nccl, 2, env, *scenario, init=False, may_log=True, **settings)
    assert "hangless" not in watched.jobs.output()  # NCCL may have remarks.
    return values


def step(tensor, group=None):
    dist.all_reduce(tensor, group=group)
    torch.cuda.synchronize()


def last_rank_does(rank, fault, timeout):
    own_monitor()
    tensor = on_gpu([1] * 1024)
    set_timeout(timeout)
    if rank == dist.get_world_size() - 1:
        fault(tensor)
    step(tensor)


def loads_data(tensor):
    time.sleep(LONG)


@on_each_backend
def test_a_host_that_never_made_the_call_is_absent(watched, env):
    message = fail(watched, "absent", (1,), 2, env, last_rank_does, loads_data, TIMEOUT)
    assert line_of(loads_data, "time.sleep") in message


def computes(tensor):
    keep_stream_busy(3 * TIMEOUT)


def test_with_timing_a_gpu_that_is_behind_is_named(watched):
    assert "its host made the call" in fail(
        watched, "frozen", (1,), 2, TIMED, last_rank_does, computes, TIMEOUT
    )


def test_without_timing_nothing_tells_the_gpus_apart(watched):
    message = fail(watched, "transport", (), 2, DEFAULT, last_rank_does, computes, TIMEOUT)
    assert "every host has made the call" in message


def broadcasts(tensor):
    dist.broadcast(tensor, 0)
    loads_data(tensor)


def test_a_call_of_another_kind_is_a_mismatch(watched):
    assert "broadcast" in fail(watched, "mismatch", (2,), 3, DEFAULT, last_rank_does, broadcasts, 2 * TIMEOUT)


def dies(tensor):
    die()


def test_a_rank_that_dies_is_named(watched):
    assert "SIGKILL" in fail(watched, "died", (1,), 2, DEFAULT, last_rank_does, dies, LONG)


def exchange(rank):
    sent, received = on_gpu([rank]), on_gpu([0])
    batch = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert received.item() == 1 - rank


def leaves_out_an_exchange(rank):
    exchange(rank)  # The first one connects the ranks, and so blocks the host.
    set_timeout(TIMEOUT)
    loads_data(None) if rank else exchange(rank)


def test_a_peer_that_never_comes_to_a_batch_is_absent(watched):
    fail(watched, "absent", (1,), 2, OLDER, leaves_out_an_exchange)


def hangs_in_a_split(rank):
    child = dist.split_group(split_ranks=[[0, 1]])
    warm_up(child)
    tensor = on_gpu([1] * 4)
    set_timeout(TIMEOUT, child)
    loads_data(tensor) if rank else step(tensor, child)


def test_a_group_that_is_split_from_another_is_watched(watched):
    fail(watched, "absent", (1,), 2, DEFAULT, hangs_in_a_split)


def trains(rank):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(GPU))
    for index in range(5):
        if (rank, index) == (1, 3):  # Long enough for the other rank to read its entries.
            keep_stream_busy(1.5)
        model(on_gpu([rank + index] * 8)).square().sum().backward()
    exchange(rank)
    return model.module.weight.grad.tolist()


@pytest.mark.uses_dynamo
def test_ddp_with_a_slow_gpu_gets_no_verdict_and_the_results_of_an_unwatched_job(watched):
    unwatched = watched.start(on_nccl, 2, DEFAULT, trains, init=False, watch=0).wait(LIMIT)
    assert succeed(watched, DEFAULT, trains) == [outcome.value for outcome in unwatched]


def is_read_during_a_capture(rank):
    recorder = recorder_named(backend_names(dist.group.WORLD)["cuda"])
    tensor, graph = on_gpu([1] * 4), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as other_thread, torch.cuda.graph(graph):
        dist.all_reduce(tensor)
        assert b"all_reduce" in other_thread.submit(recorder.entries).result()
    graph.replay()
    graph.replay()
    result = tensor.tolist()
    graph.reset()  # NCCL does not destroy a communicator that a graph still uses.
    return result


@on_each_backend
def test_a_capture_survives_a_reading(watched, env):
    assert succeed(watched, env, is_read_during_a_capture) == [[4] * 4] * 2
