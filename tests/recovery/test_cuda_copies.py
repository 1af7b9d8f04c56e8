"""Snapshots of CUDA tensors, on a stand-in that runs queued work late. A missing wait tears them there.

Each step adds 1 to all of the state. So a snapshot is whole if all its numbers are its step.
"""

import os
from types import SimpleNamespace

import pytest
import torch
from late_gpu import GPU, SECONDS_PER_BYTE, LateGpu
from recovery.lone_loops import Keeper, steps_of

from hangless.recovery.loop import _cuda_copy, _snapshots
from hangless.recovery.loop._snapshots import SnapshotTaker
from hangless.recovery.state._objects import State

pytestmark = pytest.mark.timeout(60)

STEPS = 5
ALL = [1, 2, 3, 4, 5]
LARGE = 256


def add_one(*tensors):
    for tensor in tensors:
        tensor.add_(1)


class AddOne(torch.optim.Optimizer):
    def __init__(self, *tensors):
        super().__init__([torch.zeros(1)], {})
        self.tensors = tensors

    def step(self):
        add_one(*self.tensors)


class Loop:
    """A loop's state, its usual step and its snapshots."""

    def __init__(self):
        # The first needs several passes through the buffer, and the second is no whole number of words.
        self.weight = torch.zeros(300, device=GPU)
        self.moment = torch.zeros(131, dtype=torch.bfloat16, device=GPU)
        self.statistic = torch.zeros(2, device=GPU)
        self.state = {"weight": self.weight, "moment": self.moment, "statistic": self.statistic}
        self.optimizer = AddOne(self.weight, self.moment)
        self.has_verdict = False
        self.keeper = Keeper()
        objects = SimpleNamespace(state=lambda: State(self.state, b"{}"), between_steps=lambda: None)
        self.taker = SnapshotTaker(self.keeper, objects, None, lambda: self.has_verdict)

    def steps(self):
        return steps_of(self.taker, STEPS)

    def train(self):
        self.statistic.add_(1)
        self.optimizer.step()

    def whole_snapshots(self):
        """The steps of the snapshots that count as valid. None of them may be torn."""
        for step, tensors in self.keeper.snapshots.items():
            assert tensors.keys() == self.state.keys()
            assert all(tensor.eq(step).all() for tensor in tensors.values()), (step, tensors)
        return list(self.keeper.snapshots)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(_cuda_copy, "_LARGE", LARGE)
    monkeypatch.setattr(_cuda_copy, "_ROWS", 16)
    monkeypatch.setattr(_cuda_copy, "_ROW_WORDS", 5)
    monkeypatch.setattr(_snapshots, "_abandoned", [])
    return LateGpu(monkeypatch)


@pytest.fixture
def loop(gpu):
    loop = Loop()
    yield loop
    loop.taker.close()
    for fd in loop.keeper.slots:
        os.close(fd)


in_either_order = pytest.mark.parametrize("prefers_newest", [False, True], ids=["side last", "side first"])


@in_either_order
def test_large_tensors_are_copied_on_a_side_stream_and_no_snapshot_is_lost(gpu, loop, prefers_newest):
    gpu.prefers_newest = prefers_newest
    for _ in loop.steps():
        loop.train()
    assert loop.whole_snapshots() == ALL
    own, side = gpu.streams
    assert own.bytes_to_host == STEPS * loop.statistic.nbytes
    assert side.bytes_to_host == STEPS * (loop.weight.nbytes + loop.moment.nbytes)


@pytest.mark.parametrize("write", ["in place", "through data", "in a graph"])
def test_a_write_that_no_optimizer_announces_costs_one_snapshot(gpu, loop, write):
    for _ in loop.steps():
        loop.statistic.add_(1)
        if write == "in a graph":
            gpu.current.queue(lambda: loop.weight.as_subclass(torch.Tensor).numpy().__iadd__(1))
        else:
            (loop.weight.data if write == "through data" else loop.weight).add_(1)
        AddOne(loop.moment).step()
    assert loop.whole_snapshots() == ALL[1:]


@pytest.mark.parametrize("moment", range(8))
def test_a_write_that_is_undone_during_the_copy_tears_no_snapshot(gpu, loop, moment):
    for step in loop.steps():
        if step == 1:  # As an evaluation with averaged weights does.
            own, side = gpu.streams
            for change, count in ((0, moment), (7, 1), (-7, 0)):
                loop.weight.data.add_(change)
                while own.run_one():
                    pass
                for _ in range(count):
                    side.run_one()
        loop.train()
    assert loop.whole_snapshots() in (ALL, ALL[1:])


def test_a_write_that_only_moves_numbers_is_noticed(loop):
    order = loop.state["order"] = torch.zeros(40, dtype=torch.int64, device=GPU).add_(torch.arange(40))
    for _ in loop.steps():
        order.copy_(order.flip(0))
        loop.train()
    firsts = {step: tensors["order"][0].item() for step, tensors in loop.keeper.snapshots.items()}
    assert firsts == {2: 0, 3: 39, 4: 0, 5: 39}


def test_a_step_in_which_a_scaler_skips_the_optimizer_loses_no_snapshot(loop):
    for step in loop.steps():
        if step != 2:
            loop.train()
    weights = {step: tensors["weight"].unique().tolist() for step, tensors in loop.keeper.snapshots.items()}
    assert weights == {1: [1], 2: [2], 3: [2], 4: [3], 5: [4]}


def test_a_hook_of_the_program_may_write(loop):
    optimizer = AddOne(loop.moment)
    optimizer.register_step_pre_hook(lambda *_: add_one(loop.weight))
    for _ in loop.steps():
        loop.statistic.add_(1)
        optimizer.step()
    assert loop.whole_snapshots() == ALL


@in_either_order
def test_two_optimizers_may_step_on_streams_of_their_own(gpu, loop, prefers_newest):
    gpu.prefers_newest = prefers_newest
    optimizers = {torch.cuda.Stream(): AddOne(tensor) for tensor in (loop.weight, loop.moment)}
    for _ in loop.steps():
        loop.statistic.add_(1)
        for stream, optimizer in optimizers.items():
            with torch.cuda.stream(stream):
                optimizer.step()
    assert loop.whole_snapshots() == ALL


@in_either_order
def test_the_steps_may_run_on_a_stream_that_is_not_current_between_them(gpu, loop, prefers_newest):
    gpu.prefers_newest = prefers_newest
    stream = torch.cuda.Stream()
    for _ in loop.steps():
        with torch.cuda.stream(stream):
            loop.train()
    assert loop.whole_snapshots() == ALL


def test_a_capture_does_not_wait_for_the_copy(gpu, loop):
    for _ in loop.steps():
        gpu.is_capturing = True
        AddOne().step()
        gpu.is_capturing = False
        loop.train()
    assert loop.whole_snapshots() == ALL


def test_an_optimizer_is_compiled_once_and_into_one_graph(loop):
    graphs = []
    optimizer = AddOne(torch.zeros(1))
    update = torch.compile(
        lambda: optimizer.step(), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for _ in loop.steps():
        update()
        loop.train()
    assert len(graphs) == 1 and loop.whole_snapshots() == ALL


def test_cpu_tensors_and_strided_ones_may_change_at_once(loop):
    others = {"count": torch.zeros(LARGE), "turned": torch.zeros(20, 30, device=GPU).t()}
    loop.state.update(others)
    for _ in loop.steps():
        add_one(*others.values())
        loop.train()
    assert loop.whole_snapshots() == ALL


def test_a_copy_that_ends_after_a_verdict_is_not_valid(loop):
    for step in loop.steps():
        loop.train()
        loop.has_verdict = step >= 3
    assert loop.whole_snapshots() == [1, 2]


def test_a_stuck_gpu_holds_up_neither_the_loop_nor_its_end(gpu, loop):
    for step in loop.steps():
        loop.train()
        gpu.is_stuck = step >= 2
        if step == 4:
            break
    loop.taker.close()
    assert loop.whole_snapshots() == [1] and len(gpu.pinned) == 2


def test_a_loop_that_raises_between_two_snapshots_does_not_wait_for_the_gpu(gpu, loop):
    for step in loop.steps():
        loop.train()
        loop.keeper.first_step = 100 if step else 0
        if step == 3:
            break
    gpu.is_stuck = True
    loop.taker.close()
    assert loop.whole_snapshots() == [1]


def test_a_loop_that_ends_leaves_no_pinned_memory_and_no_hook(gpu, loop):
    for _ in loop.steps():
        loop.train()
    loop.taker.close()
    gpu.current = None  # A hook would fail on this.
    AddOne().step()
    assert not gpu.pinned


def test_a_state_may_outgrow_its_slots(gpu, loop):
    for step in loop.steps():
        loop.train()
        if step == 2:
            loop.state["late"] = torch.ones(2**19, device=GPU)[::2]
    assert list(loop.keeper.snapshots) == ALL and loop.keeper.snapshots[5]["late"].all()
    assert len(gpu.pinned) == 2 and min(gpu.pinned.values()) > 2**20


def test_without_pinned_memory_snapshots_go_on_and_the_program_sees_no_error(gpu, loop):
    gpu.refuses_pinning = True
    for _ in loop.steps():
        assert gpu.last_error is None
        loop.train()
    assert loop.whole_snapshots() == ALL and len(gpu.streams) == 1


@pytest.mark.parametrize("stream", ["own", "side"])
def test_a_full_gpu_costs_one_snapshot(gpu, loop, stream):
    for step in loop.steps():
        loop.train()
        if step == 1:
            gpu.full_streams = [gpu.streams[stream == "side"]]
    assert loop.whole_snapshots() == [1, 3, 4, 5]


@pytest.mark.parametrize("forward", [0.0, 500.0])
def test_the_cost_is_the_time_that_the_gpu_was_held_up(gpu, loop, forward):
    for _ in loop.steps():
        gpu.current.queue(seconds=forward)
        loop.train()
    exposed = [loop.statistic] if forward else loop.state.values()
    expected = sum(tensor.nbytes for tensor in exposed) * SECONDS_PER_BYTE
    costs = [taken.cost for taken in loop.keeper.answers[:-1]]
    assert max(costs[:2]) < expected  # The time of setting up each slot is taken off, and here it was none.
    assert costs[2:] == pytest.approx([expected] * (STEPS - 3))


def test_steps_are_timed_on_the_gpu_when_the_host_runs_ahead(gpu, loop):
    loop.keeper.first_step = 3
    for _ in loop.steps():
        gpu.current.queue(seconds=500.0)
        loop.train()
    assert [taken.step_time for taken in loop.keeper.answers] == pytest.approx([500.0] * 3)
