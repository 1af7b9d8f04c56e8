"""Work, its future, and progress in the background."""

import ctypes
import gc
import os
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from c10d.calls.local_reference import assert_same_bits
from c10d.calls.seeded_calls import Case, all_gather_single

import hangless

pytestmark = pytest.mark.ranks(2)


def start_before_rank_1(start, meanwhile):
    """On rank 0, `meanwhile` gets a call that cannot have finished."""
    if dist.get_rank() == 1:
        dist.recv(torch.empty(0), 0, tag=99)
    work = start()
    if dist.get_rank() == 0:
        meanwhile(work)
        dist.send(torch.empty(0), 1, tag=99)
    return work


def plain(tensor):
    return dist.all_reduce(tensor, async_op=True)


def method(tensor):
    return dist.group.WORLD.allreduce(tensor)


def coalesced(tensor):
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        dist.all_reduce(tensor)
    return manager.works[0]


@pytest.mark.integration
@pytest.mark.parametrize("start", [plain, method, coalesced])
def test_methods(start):
    case = Case(1, 10)
    tensor = case.values(case.rank)

    def while_pending(work):
        assert not work.is_completed()
        assert not work.get_future().done()
        with pytest.raises(dist.DistBackendError, match="still pending"):
            work.wait(timedelta(milliseconds=1))
        assert_same_bits(tensor, case.values(0))

    work = start_before_rank_1(lambda: start(tensor), while_pending)
    assert isinstance(work, dist.Work)
    assert work.wait(timeout=timedelta(seconds=30)) and work.wait()
    work.synchronize()
    work.block_current_stream()
    assert work.is_completed() and work.is_success() and work.exception() is None
    for (result,) in (work.result(), work.get_future().wait()):
        assert result is tensor
    assert_same_bits(tensor, case.reduced())


def test_methods_after_a_failure():
    if dist.get_rank() == 1:
        with pytest.raises(hangless.CollectiveError):
            dist.recv(torch.empty(1), 0)
        return
    works = [start(torch.ones(1)) for start in (plain, method, coalesced)]
    futures = [work.get_future() for work in works]
    hangless.abort(reason="enough")
    for work, future in zip(works, futures, strict=True):
        for wait in (work.wait, work.result):
            with pytest.raises(hangless.CollectiveError, match="enough"):
                wait()
        assert work.is_completed() and not work.is_success()
        assert isinstance(work.exception(), hangless.CollectiveError)
        with pytest.raises(RuntimeError, match="enough"):
            future.wait()
    with pytest.raises(hangless.CollectiveError):
        futures[0].wait()


def test_a_synchronous_method_returns_a_finished_handle():
    options = dist.AllreduceOptions()
    options.asyncOp = False
    work = dist.group.WORLD.allreduce([torch.ones(1)], options)
    assert work.is_completed() and work.is_success() and work.wait()
    assert work.get_future().done()


@pytest.mark.parametrize("start", [plain, method])
def test_a_callback_may_issue_and_await_collectives(start):
    case = Case(2, 1000)
    tensors = [case.values(case.rank, part) for part in range(6)]

    def chain(rest):
        if rest:
            start(rest[0]).get_future().then(lambda _: chain(rest[1:])).wait()
        else:
            dist.barrier()

    future = start_before_rank_1(
        lambda: start(tensors[0]).get_future().then(lambda _: chain(tensors[1:])), lambda _: None
    )
    future.wait()
    for part, tensor in enumerate(tensors):
        assert_same_bits(tensor, case.reduced(part))


def test_callbacks_run_with_nobody_waiting():
    case, ran = Case(3, 1500), threading.Semaphore(0)
    tensor = case.values(case.rank)

    def start():
        for part in tensor.split(3):
            plain(part).get_future().add_done_callback(lambda _: ran.release())

    start_before_rank_1(start, lambda _: None)
    assert all(ran.acquire(timeout=30) for _ in range(500))
    assert_same_bits(tensor, case.reduced())


def test_an_error_in_a_callback_leaves_the_group_alone():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        plain(torch.ones(1)).get_future().then(lambda _: 1 / 0).wait()
    dist.barrier()


@pytest.mark.parametrize(
    "finish", [lambda w: w.wait(), lambda w: w.get_future().wait()], ids=["wait", "future"]
)
def test_finished_work_frees_its_tensors_without_the_collector(finish):
    gc.disable()
    try:
        tensor, freed = torch.ones(5), threading.Event()
        weakref.finalize(tensor.untyped_storage(), freed.set)
        finish(plain(tensor))
        del tensor
        assert freed.wait(10)
    finally:
        gc.enable()


def test_calls_progress_while_the_gil_is_held(tmp_path):
    case, pipe = Case(4, 1_000_000), tmp_path / "pipe"
    total, message = case.values(case.rank), case.values(case.rank, 1)
    if case.rank == 0:
        os.mkfifo(pipe)
    dist.barrier()
    with open(pipe, "wb" if case.rank else "rb", buffering=0) as end:
        works = [plain(total), (dist.irecv if case.rank else dist.isend)(message, 1 - case.rank)]
        if case.rank == 0:
            # PyDLL keeps the GIL, here until rank 1 has its results.
            assert ctypes.PyDLL(None).read(end.fileno(), ctypes.create_string_buffer(1), 1) == 1
        assert all(work.wait() for work in works)
        if case.rank == 1:
            end.write(b".")
    assert_same_bits(total, case.reduced())
    assert_same_bits(message, case.values(0, 1))


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_calls_show_in_the_profiler():
    tensor, peer = torch.ones(4), 1 - dist.get_rank()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0, async_op=True).wait()
        all_gather_single(torch.empty(8), tensor)
        (dist.send if peer else dist.recv)(tensor, peer)
        dist.barrier()
    names = [event.name for event in profile.events() if event.name.startswith("hangless:")]
    calls = ["all_reduce", "broadcast", "all_gather", "send" if peer else "recv", "barrier"]
    assert names == [f"hangless:{call}" for call in calls]


def finished(tensor):
    blocking = dist.AllreduceOptions()
    blocking.asyncOp = False
    return dist.group.WORLD.allreduce([tensor], blocking)


@pytest.mark.parametrize("start", [plain, coalesced, finished])
def test_a_wait_asks_for_a_timedelta(start):
    work = start(tensor := torch.ones(1))
    with pytest.raises(TypeError, match=r"not as int.*work.wait\(timedelta\(seconds=5\)\)"):
        work.wait(5)
    with pytest.raises(TypeError, match="timedelta, not as str"):
        work.wait("5")
    assert work.wait(30.0) and work.wait(0) and work.wait(None)
    assert tensor == 2


def test_a_float_is_a_timeout_in_seconds_as_on_gloo():
    def times_out(work):
        with pytest.raises(dist.DistBackendError, match=r"after 0\.001 s"):
            work.wait(0.001)

    start_before_rank_1(lambda: plain(torch.ones(1)), times_out).wait()
