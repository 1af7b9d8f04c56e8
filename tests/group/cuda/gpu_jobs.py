"""Runs a scenario as a job on CUDA tensors: on the double, or with all ranks on one real GPU."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from jobs import LONG, Jobs

from hangless.testing.processes._preload import preload

GPU = torch.device("cuda", 0)
# Each rank poses as a host of its own, or NCCL would refuse to share the GPU.
_ONE_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}


def is_double():
    return "NCCL_DOUBLE_DIR" in os.environ


def on_gpu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=GPU)


def all_reduce(group=None, **named):
    tensor = on_gpu([1, 1, 1, 1])
    dist.all_reduce(tensor, group=group, **named)
    return tensor


def warm_up(group=None):
    assert all_reduce(group).tolist() == [dist.get_world_size(group)] * 4


def set_timeout(seconds, group=None):
    (group or dist.group.WORLD).set_timeout(timedelta(seconds=seconds))


def meet_on_cpu():
    dist.all_reduce(torch.zeros(1))


def keep_stream_busy(seconds):
    """For about that long: a cycle takes 0.5 to 1 ns."""
    torch.cuda._sleep(int(seconds * (1e9 if is_double() else 1.9e9)))


def share_one_gpu(rank):
    os.environ.update(_ONE_GPU, NCCL_HOSTID=f"rank-{rank}")
    torch.cuda.set_device(GPU)


def _main(rank, world_size, init_method, scenario, generation, warm, timeout, env, init, args):
    os.environ.update(env)
    if generation:
        import nccl_double

        nccl_double.install(generation)
    else:
        share_one_gpu(rank)
    if init is None:
        return scenario(rank, world_size, init_method, *args)
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size, **init)
    if warm:
        warm_up()
    meet_on_cpu()  # Starting takes as long as it takes; only then does a short timeout apply.
    set_timeout(timeout)
    result = scenario(rank, *args)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


class GpuJobs(Jobs):
    def __init__(self, folder, generation):
        """`generation` is the double's, or None for real."""
        super().__init__(folder / "jobs")
        self.generation = generation
        self.full_exit = generation is None  # The real CUDA and NCCL have a teardown that can hang.
        self.abort_timeout = 0.5 if generation else 4
        """Short, but enough for a real abort."""
        self._env = {"NCCL_DOUBLE_DIR": str(folder)} if generation else {}

    def start(self, scenario, size, *args, warm=True, timeout=LONG, env=(), init=(), **settings):
        """With `init=None` the scenario gets `(rank, world_size, init_method)` and makes its own group."""
        preload(scenario.__module__, *(["nccl_double"] if self.generation else []))
        how = self.generation, warm, timeout, self._env | dict(env), None if init is None else dict(init)
        return super().start(_main, size, scenario, *how, args, timeout=None, **settings)

    def succeed(self, scenario, size, *args, **settings):
        outcomes = self.run(scenario, size, *args, **settings)
        output = self.output_so_far()
        assert not any(outcome.exit_code for outcome in outcomes), output
        assert not output if self.generation else "hangless:" not in output, output  # NCCL may have remarks.
        return [outcome.value for outcome in outcomes]
