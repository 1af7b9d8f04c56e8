"""Copies of CUDA tensors to which ranks pass different dtypes."""

import re

import pytest
import torch
import torch.distributed as dist
from gpu_jobs import all_reduce, meet_on_cpu, on_gpu
from jobs import LIMIT, line_of, until

HOSTS = pytest.mark.parametrize("hosts", ["", "ab"], ids=["one host", "two hosts"])
WARNING = "ranks passed different dtypes to"


def ends_at_once(rank):
    dist.broadcast(on_gpu([1], torch.uint8 if rank else torch.bool), 0)
    if rank == 0:
        dist.broadcast(on_gpu([1, 2]), 0)  # sends
    else:
        dist.broadcast(on_gpu([0, 0], torch.int32), 0)  # receives


@HOSTS
def test_a_job_that_ends_right_after_the_call_gets_both_dtypes_and_lines(gpus, hosts):
    assert [outcome.exit_code for outcome in gpus.run(ends_at_once, 2, hosts=hosts)] == [0, 0]
    output = gpus.output()
    assert output.count(WARNING) == 1
    assert re.search(rf"rank 0 +broadcast +float32\[2\] from 0 +{line_of(ends_at_once, '# sends')}", output)
    assert re.search(rf"rank 1 +broadcast +int32\[2\] from 0 +{line_of(ends_at_once, '# receives')}", output)


def gathers(dtype):
    dist.all_gather_into_tensor(on_gpu([0, 0], dtype), on_gpu([1], dtype))


def runs_on(rank, is_first_use, done):
    if not is_first_use:
        gathers(torch.float32)
        gathers(torch.int32)
    gathers(torch.int32 if rank else torch.float32)
    for _ in range(20):
        all_reduce().tolist()
    until(done.exists)
    meet_on_cpu()


@HOSTS
@pytest.mark.parametrize(("is_first_use", "buffer_size"), [(True, 4), (False, 100)])
def test_a_single_call_in_a_running_job_is_found(gpus, tmp_path, hosts, is_first_use, buffer_size):
    ranks = gpus.start(runs_on, 2, is_first_use, tmp_path / "done", hosts=hosts, buffer_size=buffer_size)
    until(lambda: f"{WARNING} all_gather: float32 and int32" in gpus.output_so_far())
    (tmp_path / "done").touch()
    assert [outcome.exit_code for outcome in ranks.wait(LIMIT)] == [0, 0]
    assert gpus.output().count(WARNING) == 1
