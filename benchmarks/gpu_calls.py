"""What hangless adds to a call on CUDA tensors.

With a GPU, two ranks share it, and time calls and training steps beside stock NCCL in the same processes.
Without one, a single rank calls a backend that does nothing. That leaves out the time inside CUDA: two
events and one question to the stream for each call, and one more question for a `wait()`.
"""

import argparse
import contextlib
import cProfile
import os
import statistics
import time
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hangless.cli.bench._machine import describe_machine
from hangless.compat import _cuda, _nccl
from hangless.testing.processes._launch import launch

CALL_TARGET, STEP_TARGET = 5e-6, 0.01
# Few enough for CUDA's queue, so that the host never waits for the device.
CALLS = 200


def calls_on(tensor: torch.Tensor, size: int) -> dict[str, Callable[[Any], object]]:
    gathered = tensor.repeat(size)
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return {
        "all_reduce": lambda group: dist.all_reduce(tensor, group=group),
        "all_reduce, async": lambda group: dist.all_reduce(tensor, group=group, async_op=True).wait(),
        "all_gather": lambda group: gather(gathered, tensor, group=group),
    }


def compare(timed: Callable[[Any], float], subjects: list[Any], rounds: int) -> list[float]:
    """Each one's median. They take turns, and the first round is for warming up."""
    seconds = [[timed(subject) for subject in subjects] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*seconds[1:], strict=True)]


def time_calls(
    groups: list[Any], tensor: torch.Tensor, settle: Callable[[], object], rounds: int
) -> dict[str, list[float]]:
    def timed(call: Callable[[Any], object], group: Any) -> float:
        began = time.perf_counter()
        for _ in range(CALLS):
            call(group)
        spent = time.perf_counter() - began
        settle()
        if group is dist.group.WORLD:  # The watchdog's share, since it holds the GIL.
            began = time.perf_counter()
            group._group.cuda.comm.poll_events()
            spent += time.perf_counter() - began
        return spent / CALLS

    calls = calls_on(tensor, dist.get_world_size())
    return {name: compare(lambda g, c=call: timed(c, g), groups, rounds) for name, call in calls.items()}


def with_ddp(layers: torch.nn.Sequential, group: Any) -> torch.nn.Module:
    return DistributedDataParallel(layers, process_group=group)


def with_fsdp2(layers: torch.nn.Sequential, group: Any) -> torch.nn.Module:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group, "cuda")
    for module in (*layers, layers):
        fully_shard(module, mesh=mesh)
    return layers


def time_steps(groups: list[Any], wrap: Callable[..., torch.nn.Module], rounds: int) -> list[float]:
    def model(group: Any) -> torch.nn.Module:
        return wrap(
            torch.nn.Sequential(*[torch.nn.Linear(1024, 1024, device="cuda") for _ in range(8)]), group
        )

    def timed(model: torch.nn.Module) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(3):
            model(batch).square().mean().backward()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / 3

    batch = torch.randn(8192, 1024, device="cuda")
    return compare(timed, [model(group) for group in groups], rounds)


def on_a_gpu(rank: int, size: int, init_method: str, rounds: int) -> dict[str, list[float]]:
    # Each rank poses as a host of its own, or NCCL would refuse to share the GPU.
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_NVLS_ENABLE="0")
    torch.cuda.set_device(0)
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=size)
    groups = [dist.new_group(backend="nccl"), dist.group.WORLD]
    times = time_calls(groups, torch.zeros(256, device="cuda"), torch.cuda.synchronize, rounds)
    times["DDP step"] = time_steps(groups, with_ddp, rounds)
    times["FSDP2 step"] = time_steps(groups, with_fsdp2, rounds)
    dist.destroy_process_group()
    return times


class Idle(dist.ProcessGroup):
    """A group, its backend and its work, and an event. None does anything."""

    def handle(self, *arguments: Any) -> Any:
        return self if arguments[-1].asyncOp else None

    allreduce = _allgather_base = all_gather_single = handle
    # Functions in C that return at once, as the real ones are in C.
    wait = shutdown = staticmethod(bool)
    record = staticmethod(id)
    query = is_completed = get_future_result = staticmethod((1).__bool__)


def without_a_gpu(
    rank: int, size: int, init_method: str, rounds: int, profile: bool
) -> dict[str, list[float]]:
    idle, stream = Idle(0, 1), types.SimpleNamespace()
    # Torch's own accessors, so that asking still costs a call into torch.
    torch.Tensor.is_cuda, torch.Tensor.get_device = torch.Tensor.is_cpu, torch.Tensor.dim
    _cuda.current_stream_address, _cuda.is_capturing = abs, bool
    torch.cuda.current_stream = lambda device: stream
    torch.cuda.device = lambda device: contextlib.nullcontext()
    _cuda.has_gpus, _cuda.new_event = lambda: True, lambda: idle
    _cuda.with_thread_state = lambda run, stream: run
    _nccl.new_nccl, _nccl.create_communicator = lambda *_: _nccl.Nccl(idle, idle), lambda *_: None
    _nccl.has_failed = _nccl.is_nonblocking = _nccl.communicator_address = lambda *_: False
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=size)
    profiler = cProfile.Profile()
    if profile:
        profiler.enable()
    times = time_calls([idle, dist.group.WORLD], torch.zeros(256), idle.wait, rounds)
    if profile:
        profiler.print_stats("tottime")
    dist.destroy_process_group()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, help="of each measurement; the median counts")
    parser.add_argument("--profile", action="store_true", help="where the time goes, leaving any GPU out")
    asked = parser.parse_args()
    has_gpu = _cuda.has_gpus() and not asked.profile
    if has_gpu:
        job = launch(on_a_gpu, 2, asked.rounds or 5)
    else:
        job = launch(without_a_gpu, 1, asked.rounds or 200, asked.profile)
    with job:
        outcomes = job.wait(80)
    if any(outcome.exit_code for outcome in outcomes):
        raise SystemExit("".join(outcome.output for outcome in outcomes))
    print(f"{outcomes[0].output}{describe_machine()}")
    print(torch.cuda.get_device_name(0) if has_gpu else "No GPU: the backend and the events do nothing")
    print(f"{'µs':<20}{'stock NCCL' if has_gpu else 'no hangless':>12}{'hangless':>12}{'added':>10}   target")
    for name, (theirs, ours) in outcomes[0].value.items():
        allowed = STEP_TARGET * theirs if name.endswith("step") else CALL_TARGET
        goal = f"{allowed * 1e6:.0f} or less{', missed' * (ours - theirs > allowed)}"
        print(f"{name:<20}{theirs * 1e6:>12.1f}{ours * 1e6:>12.1f}{(ours - theirs) * 1e6:>10.1f}   {goal}")


if __name__ == "__main__":
    main()
