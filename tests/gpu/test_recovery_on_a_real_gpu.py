"""`hangless.steps` on a real GPU: whole jobs with faults, and the copies of one process.

They use the fixture `programs` only for its device, so that they also run on the CPU.
"""

import mmap
import re

import pytest
import torch
from gpu_jobs import _ONE_GPU
from program_parts import delay_stream
from recovered_jobs import check_same_bits
from recovery.lone_loops import Keeper, steps_of
from torch import nn

from hangless.compat._copies import pin, unpin
from hangless.recovery.loop._snapshots import SnapshotTaker
from hangless.recovery.state._generators import restore_generators, state_of_generators
from hangless.recovery.state._objects import Objects

FAULTS = [["kill", 1, "after the optimizer", 4], ["hang", 0, "after forward", 4], ["kill", 0, "snapshot", 4]]
STEPS = 5
ALL = [1, 2, 3, 4, 5]


@pytest.mark.slow_program
@pytest.mark.timeout(240)
@pytest.mark.parametrize("mode", ["backend", "watch"])
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_the_same_bits_after_kills_and_a_hang(programs, tmp_path, parallelism, mode):
    device = programs.device.type
    stock = "nccl" if device == "cuda" else "gloo"
    ended, _ = check_same_bits(
        tmp_path,
        *(["--watch"] if mode == "watch" else []),
        env=_ONE_GPU | {"HANGLESS_SNAPSHOT_EVERY": "1"},
        limit=180,
        parallelism=parallelism,
        backend=stock if mode == "watch" else "hangless",
        device=device,
        steps=16,
        has_loader=False,
        faults=FAULTS,
    )
    # A job that began anew after each fault would have the same bits too.
    resumed = [int(step) for step in re.findall(r"going on from step (\d+)", ended.stderr)]
    assert len(resumed) == len(FAULTS) and 0 < resumed[0] < resumed[-1], ended.stderr


class Counters(nn.Module):
    """Each step adds 1 to all of its state. So a snapshot is whole if all its numbers are its step."""

    def __init__(self, device):
        super().__init__()
        # On a GPU the first takes milliseconds to copy, and several passes through the buffer.
        self.large = nn.Parameter(torch.zeros(2**25 if device.type == "cuda" else 8, device=device))
        self.odd = nn.Parameter(torch.zeros(2**20 + 1, dtype=torch.bfloat16, device=device))
        self.strided = nn.Parameter(torch.zeros(1024, 512, device=device).t())
        self.small = nn.Buffer(torch.zeros(3, dtype=torch.int64, device=device))
        self.on_host = nn.Buffer(torch.zeros(3))
        for parameter in self.parameters():
            parameter.grad = torch.full_like(parameter, -1)

    def forward(self):
        self.small.add_(1)
        self.on_host.add_(1)


def captured(function, device):
    """A function that replays `function` from a CUDA graph."""
    if device.type != "cuda":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def counts(rank, world_size, init_method, device, variant):
    """Returns the steps of the valid snapshots, and whether the copies overlapped the steps to the end."""
    model = Counters(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    if variant == "early write":
        model.large.grad = None
    keeper = Keeper(lambda tensor: (tensor.min().item(), tensor.max().item()))
    taker = SnapshotTaker(keeper, Objects({"model": model, "optimizer": optimizer}), 1, lambda: False)
    update = optimizer.step
    for step in steps_of(taker, STEPS):
        if variant == "graph" and step == 1:
            update = captured(optimizer.step, device)
        if variant == "early write":
            model.large.data.add_(1)
        model()
        update()
        if variant == "plain" and step == 2:  # A loader's worker, forked after the slots were pinned.
            assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1, timeout=30))) == 2
        delay_stream(device, 0.1)  # So that the next step is queued before the copy begins.
    taker.close()
    for step, snapshot in keeper.snapshots.items():
        ranges = [snapshot[f"model.{name}"] for name in model.state_dict()]
        assert set(ranges) == {(step, step)}, (step, snapshot)
    assert all(taken.cost > 0 and taken.step_time > 0 for taken in keeper.answers), keeper.answers
    copier = taker._cuda
    return list(keeper.snapshots), bool(copier and copier._side_streams and copier._may_overlap)


def alone(jobs, scenario, *args):
    [outcome] = jobs.run(scenario, 1, *args, timeout=None)
    assert outcome.exit_code == 0, jobs.output()
    return outcome.value


@pytest.mark.uses_dynamo
def test_a_large_state_is_copied_beside_the_next_step(programs, jobs):
    assert alone(jobs, counts, programs.device, "plain") == (ALL, programs.device.type == "cuda")


@pytest.mark.uses_dynamo
@pytest.mark.parametrize("variant", ["early write", "graph"])
def test_a_write_that_does_not_wait_costs_at_most_one_snapshot(programs, jobs, variant):
    valid, _ = alone(jobs, counts, programs.device, variant)
    assert len(valid) >= STEPS - 1


def draws_twice(rank, world_size, init_method, device):
    noise = torch.rand(8, device=device)
    draw = captured(noise.uniform_, device)

    def drawn():
        draw()
        return noise.tolist(), torch.rand(8, device=device).tolist()

    earlier = drawn()
    state = state_of_generators()
    first = drawn()
    restore_generators(state)
    return earlier != first == drawn()


def test_a_graph_draws_the_same_numbers_after_the_generators_are_restored(programs, jobs):
    assert alone(jobs, draws_twice, programs.device)


def pins_twice(rank, world_size, init_method, device):
    memory = torch.frombuffer(mmap.mmap(-1, 2**20), dtype=torch.uint8)
    answers = [pin(memory, device), pin(memory, device)]
    total = torch.ones(2, device=device).sum().item()
    unpin(memory, device)
    return answers, total


@pytest.mark.gpu
def test_a_refusal_to_pin_leaves_no_error_for_the_program(programs, jobs):
    assert alone(jobs, pins_twice, programs.device) == ([True, False], 2)
