"""What the engine relies on in CUDA's events, graphs and errors. The double and a real GPU must both pass."""

import os

import pytest
import torch
from contract_jobs import Background, check, mark, stays_false
from gpu_jobs import GPU, keep_stream_busy, on_gpu
from jobs import until

from hangless.compat import _graphs, _nccl
from hangless.diagnosis._gpu_errors import Trouble, gpu_error


def records_again(me):
    me.warm_up()
    if me.rank == 1:
        me.join_when_told()
        return
    tensor, stuck, waiting = on_gpu([1]), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(stuck):
        me.all_reduce(tensor)
    event = mark(stuck)
    waiting.wait_event(event)
    behind = mark(waiting)
    assert not event.query()
    event.record()
    until(event.query)
    assert stays_false(behind.query)
    me.tell("join")
    until(behind.query)


def test_a_pending_event_can_be_recorded_again_and_a_stream_keeps_waiting_for_the_earlier_point(gpus):
    check(gpus, records_again)


def queries_during_captures(*_):
    keep_stream_busy(0)  # Loads the kernel.
    event, side = mark(), torch.cuda.Stream()
    until(event.query)

    def query_safely():
        assert not torch.cuda.is_current_stream_capturing()  # So asking the stream is no protection.
        with _graphs.safe_to_query(GPU.index):
            return event.query()

    def query_after_a_safe_block():
        query_safely()
        return event.query()

    with torch.cuda.stream(side):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        keep_stream_busy(0)
        assert torch.cuda.is_current_stream_capturing()
        assert Background(query_safely).result()
        graph.capture_end()
        assert not torch.cuda.is_current_stream_capturing()
        graph.replay()
        until(mark().query)

        # This comes last, since torch does not tidy up after a capture that has failed.
        ruined = torch.cuda.CUDAGraph()
        ruined.capture_begin()
        keep_stream_busy(0)
        with pytest.raises(RuntimeError, match="when stream is capturing") as caught:
            Background(query_after_a_safe_block).result()
        assert gpu_error(str(caught.value)) is None
        with pytest.raises(RuntimeError, match="during capture"):
            ruined.capture_end()


def test_a_query_from_another_thread_ruins_a_capture_unless_it_is_made_safely(gpus):
    gpus.succeed(queries_during_captures, 1, init=None)


def capture_an_all_reduce(me, tensor):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        me.all_reduce(tensor)
    return graph


def replays_against_eager_calls(me):
    me.warm_up()
    graph = capture_an_all_reduce(me, tensor := on_gpu([1]))
    assert tensor.item() == 1
    for replaying_rank in (0, 1):
        graph.replay() if me.rank == replaying_rank else me.all_reduce(tensor)
    assert tensor.item() == 4
    graph.reset()


def test_one_ranks_replay_pairs_with_anothers_eager_call(gpus):
    """NCCL's manual asks that all ranks replay together. This checks what NCCL does with a small tensor."""
    check(gpus, replays_against_eager_calls)


def aborts_a_stuck_replay(me):
    me.warm_up()
    graph = capture_an_all_reduce(me, tensor := on_gpu([1]))
    graph.replay()
    assert tensor.item() == 2
    if me.rank == 1:
        graph.reset()
        return
    graph.replay()
    behind = mark()
    assert stays_false(behind.query)
    aborting = Background(me.abort)
    until(behind.query)
    assert stays_false(aborting.has_ended)
    graph.reset()
    aborting.result()


def test_an_abort_frees_a_stuck_replay_but_returns_only_once_the_graph_is_reset(gpus):
    check(gpus, aborts_a_stuck_replay)


def assert_raises_the_fault(query):
    with pytest.raises(torch.AcceleratorError) as caught:
        query()
    found = gpu_error(str(caught.value))
    assert found and found.is_sticky and found.trouble is Trouble.KERNEL, caught.value


def breaks_its_gpu(me):
    from faulty_gpus import trip_an_assert  # It imports the double.

    def fail():
        trip_an_assert()
        torch.cuda.current_stream().synchronize()

    me.warm_up()
    if me.rank == 1:
        return
    on_gpu([1, 2])[on_gpu([0], torch.int64)]  # Loads the kernel that will fail.
    event = mark()
    work = me.all_reduce(on_gpu([1]), is_async=True)
    assert_raises_the_fault(fail)
    assert_raises_the_fault(event.query)
    if _nccl._is_rewritten():  # It only logs CUDA's error.
        assert work.is_completed() and _nccl.has_failed(work.get_future_result())
    else:
        assert_raises_the_fault(work.is_completed)
    me.tell("done")
    me.hear("done")
    os._exit(0)  # NCCL cannot be ended without a working GPU.


def test_after_a_fault_in_a_kernel_every_query_fails(gpus):
    check(gpus, breaks_its_gpu)
