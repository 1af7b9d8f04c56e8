"""What we ask of NCCL's backend, as only the double can tell."""

import os
import socket
import threading

import cuda_double
import nccl_double
import nccl_group
import pytest
import torch.distributed as dist
from gpu_jobs import GPU, all_reduce, meet_on_cpu, on_gpu, warm_up
from jobs import LONG, caught, die, until, verdict_of

import hangless

both_generations = pytest.mark.parametrize("generation", ["older", "rewritten"])


def healthy(rank):
    [backend] = nccl_double.backends
    nccl_group.calls.clear()
    cuda_double.counts.clear()
    for _ in range(10):
        all_reduce()
        dist.broadcast(on_gpu([1]), 0, async_op=True).wait()
    until(dist.group.WORLD._is_idle)
    assert nccl_group.calls == ["allreduce", "broadcast"] * 10
    assert not cuda_double.counts
    dist.destroy_process_group()
    assert backend.ended_by == ["shutdown"]
    assert [thread.name for thread in threading.enumerate() if "hangless" in thread.name] == []


@both_generations
def test_the_healthy_path_adds_no_collective_and_no_synchronisation(gpus):
    gpus.succeed(healthy, 2)


def on_the_cpu_only(rank):
    dist.barrier()
    assert not nccl_double.backends


@pytest.mark.integration
def test_a_job_on_cpu_tensors_makes_no_nccl_backend(gpus):
    gpus.succeed(on_the_cpu_only, 2, warm=False)


USERS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_DESYNC_DEBUG": "1", "TORCH_NCCL_NAN_CHECK": "1"}


def configured(rank, size, init_method):
    before, options = dict(os.environ), dist.ProcessGroupNCCL.Options()
    options.is_high_priority_stream, options.config.max_ctas = True, 4
    theirs = {"pg_options": options, "device_id": GPU}
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=size, **theirs)
    [parent] = nccl_double.backends
    assert parent.is_connected and parent.bound_device_id == GPU and not nccl_group.calls

    if hangless.split_group([[1]]):
        child = nccl_double.backends[1]
        assert child.was_split_off and child.is_connected and child.bound_device_id == GPU
        assert (
            child.options.global_ranks_in_group == [1] and child.options.config is not parent.options.config
        )
    assert len(nccl_double.backends) == 1 + rank
    assert parent.options.global_ranks_in_group == [0, 1] and parent.options.split_from is None
    assert not hasattr(options, "group_name") and not getattr(options, "lazy_init", False)
    for backend in nccl_double.backends:
        assert backend.options.is_high_priority_stream and backend.options.config.max_ctas == 4
        assert backend.options._timeout.days > 7
        seen = [backend.environment[name] for name in (*USERS, "TORCH_NCCL_ENABLE_MONITORING")]
        assert seen == ["0", "0", "1", "0"]
    assert dict(os.environ) == before
    assert {name: nccl_double.getenv(name) for name in USERS} == USERS

    ours = dist.group.WORLD._get_backend(GPU)
    assert ours.register_mem_pool("a pool") == "registered a pool"
    assert ours.options is parent.options and ours.mem_allocator == parent.mem_allocator
    assert ours.get_error() is parent.get_error()
    assert not hasattr(ours, "no_such_method")
    dist.destroy_process_group()
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        ours.register_mem_pool("a pool")


@pytest.mark.integration
@both_generations
def test_device_options_and_splits_reach_a_disarmed_backend(gpus):
    gpus.succeed(configured, 2, init=None, env=USERS)


def _store_on_loopback(rank, init_method):
    files = dist.FileStore(init_method.removeprefix("file://"))
    if rank:
        return dist.TCPStore("127.0.0.1", int(files.get("port")))
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    files.set("port", str(port))
    return store


def never_connects(rank, size, init_method):
    store = _store_on_loopback(rank, init_method)
    dist.init_process_group("hangless", store=store, rank=rank, world_size=size)
    if rank == 0:
        store.get("the store answers")
        hangless.abort()
        store.get("done")
        return None
    threading.Thread(
        target=lambda: until(lambda: nccl_double.backends) and store.set("the store answers", "")
    ).start()
    error = caught(all_reduce)
    store.set("done", "")
    return error


def test_a_connection_that_never_comes_leaves_the_store_usable(gpus):
    verdict_of(gpus.run(never_connects, 2, init=None)[1:], "aborted", (0,))


def stuck_in_a_split(rank):
    if rank == 1:
        nccl_double.Backend.perform_nocolor_split = lambda *_: die()
    error = caught(hangless.split_group, [[0]])
    assert nccl_double.getenv("TORCH_NCCL_ENABLE_MONITORING") is None
    return error


@pytest.mark.parametrize("generation", ["rewritten"])
def test_a_split_that_never_returns_raises_and_restores_the_environment(gpus):
    verdict_of(gpus.run(stuck_in_a_split, 2, ranks=[0], init={"device_id": GPU}), "died", (1,))


def network_fails(rank, is_reported):
    [backend] = nccl_double.backends
    backend.link.is_cut = True
    work = dist.all_reduce(tensor := on_gpu([1]), async_op=True)
    work.wait()
    if is_reported:
        backend.error = nccl_double.ErrorType.COMM_ERROR
    return tensor.item()


@pytest.mark.parametrize("is_reported", [True, False])
def test_a_call_that_all_entered_and_that_fails_or_stalls_blames_nobody(gpus, is_reported):
    outcomes = gpus.run(network_fails, 2, is_reported, timeout=LONG if is_reported else 1)
    assert ("NCCL" in verdict_of(outcomes, "transport", ())) or not is_reported


def ungrouped(rank):
    tensors = [on_gpu([0]), on_gpu([0])]
    dist.isend(tensors[0], 1 - rank)
    dist.irecv(tensors[1], 1 - rank).wait()
    return tensors[1].item()


@both_generations
def test_sends_that_are_not_grouped_with_their_receives_are_a_deadlock(gpus):
    """On the double no send is buffered, as on NCCL no large one is."""
    verdict_of(gpus.run(ungrouped, 2), "deadlock", ())


def forks(rank):
    tensor = on_gpu([1])
    if (child := os.fork()) == 0:
        try:
            dist.all_reduce(tensor)
        except dist.DistBackendError as error:
            dist.destroy_process_group()
            os._exit(int("forked child" not in str(error) or bool(nccl_double.backends[0].ended_by)))
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    warm_up()
    meet_on_cpu()


def test_a_forked_child_is_refused_and_harms_nothing(gpus):
    gpus.succeed(forks, 2)
