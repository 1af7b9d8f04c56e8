"""What a CUDA call keeps from its caller's thread, and what it lets go of. These also run on a real GPU."""

import time
import weakref

import pytest
import torch
import torch.distributed as dist
from gpu_jobs import GPU, all_reduce, is_double, keep_stream_busy, meet_on_cpu, on_gpu, set_timeout, warm_up
from jobs import LONG, caught, die, until, verdict_of
from torch.utils._python_dispatch import TorchDispatchMode

bound_or_not = pytest.mark.parametrize("init", [{}, {"device_id": GPU}], ids=["unbound", "bound"])


def first_collective(rank):
    dist.all_reduce(on_gpu([1] * 4))


def first_message(rank):
    (dist.send, dist.recv)[rank](on_gpu([1] * 4), 1 - rank)


def profiled(rank, call):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities) as profile, torch.profiler.record_function("step"):
        call(rank)
    torch.cuda.synchronize()
    [step] = [event for event in profile.events() if event.name == "step"]
    return [e.name for e in profile.events() if e.name.startswith("nccl:") and e.thread == step.thread]


@bound_or_not
@pytest.mark.parametrize("call", [first_collective, first_message])
def test_the_profiler_sees_a_groups_first_call_once(gpus, init, call):
    outcomes = gpus.run(profiled, 2, call, warm=False, init=init)  # The profiler may have remarks.
    assert [len(outcome.value) for outcome in outcomes] == [1, 1], gpus.output_so_far()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))


def under_a_mode(rank, call):
    with Recorder() as recorder:
        call(rank)
    torch.cuda.synchronize()
    return recorder.calls


@pytest.mark.uses_dynamo
@pytest.mark.parametrize(
    ("call", "seen"),
    [
        (first_collective, [["allreduce_.default"]] * 2),
        (first_message, [["send.default"], ["recv_.default"]]),
    ],
)
def test_a_dispatch_mode_sees_a_groups_first_call(gpus, call, seen):
    assert gpus.succeed(under_a_mode, 2, call, warm=False) == seen


def drops_its_outputs(rank):
    """Rank 1 calls only once rank 0 has looked, so the calls cannot have ended by then."""
    outputs = [on_gpu([1] * 1024) for _ in range(4)]
    dist.all_reduce(outputs[0], async_op=True).wait()
    (dist.irecv, dist.isend)[rank](outputs[1], 1 - rank).wait()
    torch.cuda.synchronize()
    if rank == 1:
        meet_on_cpu()
    references = [weakref.ref(output) for output in outputs]
    before = 0 if is_double() else torch.cuda.memory_allocated()
    for _ in range(2):  # The second is a repeat.
        dist.all_reduce(outputs.pop(), async_op=True).wait()
    (dist.irecv, dist.isend)[rank](outputs.pop(), 1 - rank).wait()
    if is_double():
        freed = sum(reference() is None for reference in references)
    else:
        freed = (before - torch.cuda.memory_allocated()) // 4096
    if rank == 0:
        meet_on_cpu()
    until(dist.group.WORLD._is_idle)
    return freed


@pytest.mark.integration
def test_outputs_are_freed_as_soon_as_the_program_has_waited_and_dropped_them(gpus):
    assert gpus.succeed(drops_its_outputs, 2)[0] == 3


def waits_behind_a_long_kernel(rank):
    sent, received = on_gpu([rank]), on_gpu([0])
    for seconds in (0.001, 3):
        works = [dist.all_reduce(on_gpu([1]), async_op=True)]
        for message in (0, 1):
            is_sender = message == rank
            works.append(dist.isend(sent, 1 - rank) if is_sender else dist.irecv(received, 1 - rank))
        keep_stream_busy(seconds)
        while works:
            works.pop().wait()
        assert received.item() == 1 - rank
        set_timeout(2)


def test_calls_that_are_done_are_no_alarm_while_the_stream_that_waited_for_them_is_busy(gpus):
    gpus.succeed(waits_behind_a_long_kernel, 2)


def waits_for_a_lost_rank(rank, is_message):
    if is_message:
        first_message(rank)
    meet_on_cpu()
    if rank == 0:
        die()
    tensor = on_gpu([1] * 4)
    dist.recv(tensor, 0) if is_message else dist.all_reduce(tensor, async_op=True).wait()
    return tensor.tolist()


@pytest.mark.parametrize("is_message", [False, True])
def test_a_call_whose_handle_is_gone_is_still_followed(gpus, is_message):
    verdict_of(gpus.run(waits_for_a_lost_rank, 2, is_message, ranks=[1]), "died", (0,))


def stuck_while_connecting(rank, how):
    if rank == 1:
        die() if how == "died" else time.sleep(LONG)
    error = caught(lambda: all_reduce().tolist())
    torch.cuda.synchronize()
    assert on_gpu([5]).item() == 5
    return error


@pytest.mark.integration
@pytest.mark.full_exit
@pytest.mark.parametrize("how", ["died", "absent"])
def test_a_thread_that_waits_inside_nccl_gets_the_verdict_and_the_process_lives(gpus, how):
    """The group is connected, but NCCL connects its transports only in the first collective."""
    timeout = 1 if how == "absent" else LONG
    outcomes = gpus.run(
        stuck_while_connecting, 2, how, ranks=[0], warm=False, init={"device_id": GPU}, timeout=timeout
    )
    verdict_of(outcomes, how, (1,))
    assert (outcomes[0].exit_code, outcomes[0].error) == (0, None), outcomes[0].output


def barrier_after_a_kernel(rank, is_async):
    marker = torch.cuda.Event()
    dist.barrier()
    keep_stream_busy(0.5)
    marker.record()
    work = dist.barrier(async_op=is_async)
    if is_async:
        work.wait()
    return marker.query()


@bound_or_not
@pytest.mark.parametrize("is_async", [False, True])
def test_a_barrier_waits_for_the_current_stream(gpus, init, is_async):
    assert gpus.succeed(barrier_after_a_kernel, 2, is_async, init=init) == [True, True]


def barrier_behind_a_stuck_call(rank):
    other = dist.new_group([0, 1])
    if rank < 2:
        warm_up(other)
    meet_on_cpu()
    if rank == 1:
        die()
    if rank == 0:
        all_reduce(other)
    dist.barrier()


def test_a_barrier_that_waits_for_its_stream_gets_the_verdict(gpus):
    verdict_of(gpus.run(barrier_behind_a_stuck_call, 3, ranks=[0, 2]), "died", (1,))
