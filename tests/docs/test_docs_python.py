"""The Python fragments, on real ranks."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from doc_blocks import covers
from gpu_jobs import GPU, set_timeout, warm_up
from jobs import all_reduce, die, is_waiting, until

import hangless


def total(group=None):
    tensor = torch.ones(1)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


@pytest.fixture
def port():
    """Of a store such as torchrun keeps for its ranks."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    yield store.port


def as_under_torchrun(rank, size, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"


def initialises(rank, size, _, port, block, imports_hangless):
    as_under_torchrun(rank, size, port)
    block.run(dist=dist, **{"hangless": hangless} if imports_hangless else {})
    result = dist.get_backend(), total(), hangless.get_options().warn_after
    dist.destroy_process_group()
    return result


@covers("README.md", "init_process_group")
def test_the_name_alone_selects_the_backend(block, jobs, port):
    assert jobs.succeed(initialises, 2, port, block, False, timeout=None) == [("hangless", 2, 30)] * 2


@covers("docs/reference/options.md", "pg_options")
def test_an_option_comes_before_its_variable(block, jobs, port):
    results = jobs.succeed(initialises, 2, port, block, True, timeout=None, warn_after=77)
    assert results == [("hangless", 2, 10)] * 2


def initialises_a_gpu(rank, size, _, port, block):
    import nccl_double

    as_under_torchrun(rank, size, port)
    block.run(dist=dist, torch=torch, local_rank=GPU.index)
    assert [backend.is_connected for backend in nccl_double.backends] == [True]
    warm_up()
    result = dist.group.WORLD.bound_device_id, total()
    dist.destroy_process_group()
    return result


@covers("docs/how-to/use-gpus.md", "device_id")
def test_device_id_makes_nccl_at_once_and_the_group_serves_both_devices(block, gpus, port):
    assert gpus.succeed(initialises_a_gpu, 2, port, block, init=None) == [(GPU, 2)] * 2


def loses_a_rank(rank, block, lost):
    block.run(hangless=hangless, train=die if rank == lost else all_reduce)
    return dist.get_rank(), dist.get_world_size(), total()


@covers("docs/how-to/survive-a-lost-rank.md", "hangless.shrink()")
def test_the_survivors_of_rank_0_print_what_the_comment_says_and_keep_their_order(block, jobs):
    [printed] = [line.partition("# ")[2] for line in block.text.splitlines() if "print(" in line]
    outcomes = jobs.run(loses_a_rank, 3, block, 0, ranks=[1, 2])
    assert [outcome.value for outcome in outcomes] == [(0, 2, 2), (1, 2, 2)], jobs.output_so_far()
    for outcome in outcomes:
        assert printed in outcome.output.splitlines()


@covers("docs/reference/api.md", "split_group")
@pytest.mark.ranks(5)
def test_children_keep_the_order_given_and_an_unlisted_rank_gets_none(block):
    half = block.run(hangless=hangless)["half"]
    if dist.get_rank() == 4:
        assert half is None
    else:
        members = [None, None]
        dist.all_gather_object(members, dist.get_rank(), group=half)
        assert members == ([0, 1] if dist.get_rank() < 2 else [3, 2])


def evaluates_slowly(rank, block, folder, timeout):
    pids, evaluated = [None, None], []
    dist.all_gather_object(pids, os.getpid())

    def evaluate(model):
        (folder / "begun").touch()
        until(lambda: is_waiting(pids[1], folder / "jobs", "barrier"))
        time.sleep(timeout + 1)  # Without the grace, the verdict would have come by then.
        evaluated.append(model)

    if rank == 1:
        until((folder / "begun").exists)
        set_timeout(timeout)
    block.run(dist=dist, hangless=hangless, evaluate=evaluate, model="model")
    return evaluated


@covers("docs/reference/api.md", "hangless.grace")
def test_a_grace_outlasts_the_timeout(block, jobs, tmp_path):
    assert jobs.succeed(evaluates_slowly, 2, block, tmp_path, 2) == [["model"], []]
