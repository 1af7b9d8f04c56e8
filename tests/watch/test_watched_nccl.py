"""Watch mode on NCCL: real ranks and a real monitor, with a stand-in for the recorder. Then torch's own."""

import os
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from jobs import LIMIT, LONG, die, line_of, meet
from nccl_recorder import NEWER, OLDER, TIMED, NcclRecorder
from watched_jobs import own_monitor

from hangless.compat import _recorder
from hangless.compat._recorder import Recorder, UnwatchableError
from hangless.importers.flight_recorder._format import decode_dump
from hangless.testing.processes._launch import preload
from hangless.watch._reader import RecorderReader

TIMEOUT = 1.5
# Longer than any wait after which a rule gives a verdict without a timeout.
SLOW = 2.5


def on(*backends):
    return pytest.mark.parametrize("backend", backends)


def on_nccl(rank, world_size, init_method, backend, scenario, *args):
    nccl = NcclRecorder(backend)
    dist.init_process_group("gloo", init_method, timedelta(seconds=LONG), world_size, rank)
    own_monitor()
    for _ in range(3):
        nccl.complete(nccl.all_reduce())
    nccl.run_watchdog()
    meet("ready")
    scenario(rank, nccl, *args)
    nccl.run_watchdog()  # Torch waits for that as it destroys a group.
    dist.destroy_process_group()


@pytest.fixture
def job(watched, backend):
    """As `watched`, but the scenario gets `(rank, nccl, *args)` after three calls that have finished."""
    preload("nccl_recorder")

    def start(scenario, size, *args, **settings):
        return watched.start(on_nccl, size, backend, scenario, *args, init=False, **settings)

    def fail(cause, culprits, *what, **settings):
        start(*what, **settings)
        return watched.verdict(cause, culprits)

    def succeed(scenario, size, *args, **settings):
        watched.succeed(on_nccl, size, backend, scenario, *args, init=False, **settings)

    return SimpleNamespace(start=start, fail=fail, succeed=succeed)


def synchronize():
    """The host waits for a stream that never finishes."""
    time.sleep(LONG)


def loads_data(nccl=None):
    time.sleep(LONG)


def step(nccl, group=None):
    nccl.start(nccl.all_reduce(group=group))
    synchronize()


def rank_2_does(rank, nccl, fault, timeout=LONG):
    nccl.timeout = timeout
    if rank == 2:
        fault(nccl)
    step(nccl)


# A host that never made the call, and a GPU that is behind


@on(OLDER, NEWER)
def test_a_host_that_never_made_the_call_is_absent(job, watched):
    message = job.fail("absent", (2,), rank_2_does, 3, loads_data, 2 * TIMEOUT, warn_after=1)
    warning = watched.jobs.output_so_far().partition("slow wait: ")[2]
    assert warning.startswith("rank 2 has not yet come to all_reduce")
    assert line_of(loads_data, "time.sleep") in warning.partition("has not failed")[0]
    assert line_of(loads_data, "time.sleep") in message and line_of(step, "all_reduce") in message


def only_enqueues(nccl):
    nccl.all_reduce()
    synchronize()


@on(TIMED)
def test_with_timing_a_gpu_that_is_behind_is_named(job):
    message = job.fail("frozen", (2,), rank_2_does, 3, only_enqueues, TIMEOUT)
    assert "its host made the call" in message and line_of(only_enqueues, "all_reduce") in message


@on(NEWER)
def test_without_timing_nothing_tells_the_gpus_apart(job):
    assert "every host has made the call" in job.fail("transport", (), rank_2_does, 3, only_enqueues, TIMEOUT)


def others_get_past_a_broadcast(rank, nccl):
    nccl.timeout = TIMEOUT + nccl.lag
    broadcast = nccl.collective("broadcast", [8], [8])
    if rank != 2:
        nccl.complete(broadcast)
    step(nccl)


@on(OLDER)
def test_without_timing_a_gpu_is_named_that_alone_has_not_finished_a_call(job):
    assert "its host made the call" in job.fail("frozen", (2,), others_get_past_a_broadcast, 3)


def chain(rank, nccl):
    """Rank 0 waits for rank 1, whose stream waits for rank 2, whose stream waits for the host of rank 3."""
    groups = [dist.new_group([first, first + 1]) for first in range(3)]
    meet("created")
    if rank == 3:
        loads_data()
    nccl.timeout = LONG if rank else TIMEOUT
    nccl.start(nccl.all_reduce(group=groups[rank]))
    if rank:
        nccl.all_reduce(group=groups[rank - 1])
    synchronize()


@on(TIMED, NEWER)
def test_a_chain_across_groups_leads_to_the_host_that_is_absent(job):
    job.fail("absent", (3,), chain, 4)


# Calls that disagree


def in_other_orders(rank, nccl):
    groups = [dist.new_group() for _ in range(2)]
    nccl.timeout = TIMEOUT
    nccl.start(nccl.all_reduce(group=groups[rank == 2]))
    nccl.all_reduce(group=groups[rank != 2])
    synchronize()


@on(TIMED)
def test_with_timing_calls_on_two_groups_in_other_orders_are_a_deadlock(job):
    job.fail("deadlock", (2,), in_other_orders, 3)


def calls_a_barrier(nccl):
    nccl.start(nccl.barrier())
    synchronize()


def reduces_less(nccl):
    nccl.start(nccl.all_reduce(512))
    synchronize()


@pytest.mark.parametrize(
    ("backend", "fault"), [(OLDER, calls_a_barrier), (NEWER, calls_a_barrier), (TIMED, reduces_less)]
)
def test_a_call_of_another_kind_or_size_is_a_mismatch(job, fault):
    message = job.fail("mismatch", (2,), rank_2_does, 3, fault)
    assert line_of(fault, "nccl.start") in message and line_of(step, "all_reduce") in message


def some_finish(rank, nccl, finishers):
    call = nccl.start(nccl.all_reduce(512 if rank == 2 else 1024))
    if rank in finishers:
        nccl.complete(call)
        step(nccl)
    synchronize()


@pytest.mark.parametrize(("backend", "finishers"), [(OLDER, [2]), (NEWER, [0, 1])])
def test_a_mismatch_is_found_when_some_ranks_have_finished_the_call(job, finishers):
    message = job.fail("mismatch", (2,), some_finish, 3, finishers)
    assert "float32[512]" in message and line_of(some_finish, "all_reduce") in message


# Ranks that go


def dies(nccl):
    die()


def exits(nccl):
    sys.exit(0)


def raises(nccl):
    raise ValueError("a bad batch")


@pytest.mark.parametrize(
    ("backend", "fault", "cause"),
    [(OLDER, dies, "died"), (NEWER, exits, "exited"), (TIMED, raises, "raised")],
)
def test_a_rank_that_goes_is_named(job, fault, cause):
    assert line_of(step, "all_reduce") in job.fail(cause, (2,), rank_2_does, 3, fault)


def watchdog_ends_rank_0(rank, nccl):
    if rank == 2:
        loads_data()
    nccl.timeout = LONG if rank else TIMEOUT
    nccl.start(nccl.all_reduce())
    time.sleep(nccl.timeout)
    os.abort()


@on(NEWER)
def test_a_rank_that_torchs_watchdog_ends_is_a_victim(job, watched):
    job.start(watchdog_ends_rank_0, 3).wait(LIMIT, [0])
    watched.verdict("absent", (2,))


# Sends and receives


def rank_1_waits_for_rank_2(rank, nccl, receive):
    """Rank 0 waits for rank 1 in a collective."""
    pair = dist.new_group([0, 1])
    meet("created")
    nccl.timeout = TIMEOUT
    if rank == 2:
        loads_data()
    if rank == 0:
        step(nccl, pair)
    receive(nccl)
    synchronize()


def alone(nccl):
    nccl.start(nccl.recv(2))


def in_a_batch(nccl):
    nccl.start(nccl.batch(("send", 2), ("recv", 2)))


def before_a_send_that_ends(nccl):
    """The counters then look as if nothing were pending."""
    nccl.start(nccl.recv(2))
    nccl.complete(nccl.send(0))


def with_the_number_of_the_last_collective(nccl):
    """The older backend counts messages and collectives apart, and shows both in the same counters."""
    for _ in range(3):
        nccl.complete(nccl.send(0))
    nccl.complete(nccl.all_reduce())
    nccl.run_watchdog()
    nccl.start(nccl.recv(2))


@pytest.mark.parametrize(
    ("backend", "receive"),
    [
        (OLDER, alone),
        (TIMED, in_a_batch),
        (NEWER, in_a_batch),
        (OLDER, before_a_send_that_ends),
        (OLDER, with_the_number_of_the_last_collective),
        (OLDER, NcclRecorder.connect_for_all_reduce),
    ],
)
def test_a_peer_that_never_comes_is_absent_and_not_the_rank_that_it_holds_up(job, receive):
    job.fail("absent", (2,), rank_1_waits_for_rank_2, 3, receive)


def receives_what_was_sent(rank, nccl):
    """The send has ended, and the receiver's GPU has not come to it."""
    nccl.timeout = TIMEOUT
    if rank == 0:
        nccl.complete(nccl.send(1))
        loads_data()
    nccl.recv(0)
    synchronize()


@on(OLDER, NEWER)
def test_a_rank_whose_send_has_ended_is_not_blamed(job):
    job.fail("transport", (), receives_what_was_sent, 2)


def reduces_and_exchanges(rank, nccl):
    nccl.timeout = TIMEOUT
    if rank == 2:
        loads_data()
    nccl.start(nccl.all_reduce())
    nccl.batch(("send", 1 - rank), ("recv", 1 - rank))
    synchronize()


@on(TIMED)
def test_a_call_before_a_batch_has_a_state_of_its_own(job):
    job.fail("absent", (2,), reduces_and_exchanges, 3)


def captures(rank, nccl):
    """A pair of ranks exchanges messages, first at once and then in a graph."""
    if rank < 2:
        exchange = [("send", 1 - rank), ("recv", 1 - rank)]
        nccl.complete(nccl.batch(*exchange))
    with nccl.capture():
        nccl.all_reduce()
        nccl.uneven_all_gather(range(1, dist.get_world_size() + 1))
        if rank < 2:
            nccl.batch(*exchange)
            nccl.recv(0) if rank else nccl.send(1)


def hangs_after_a_capture(rank, nccl):
    nccl.timeout = TIMEOUT
    captures(rank, nccl)
    if rank == 1:
        loads_data()
    step(nccl)


@on(TIMED)
def test_the_entries_of_a_capture_do_not_change_a_later_verdict(job):
    assert "rank 1 did not come to all_reduce" in job.fail("absent", (1,), hangs_after_a_capture, 3)


# Healthy jobs


def runs_far_ahead(rank, nccl):
    """Each call ends in good time, but the GPUs take longer for all than the warning waits."""
    calls = [nccl.all_reduce(index + 1) for index in range(100)]
    meet("enqueued")
    for index, call in enumerate(calls):
        nccl.start(call)
        time.sleep(0.7 if index % 25 == 0 else 0)
        nccl.complete(call)


@on(NEWER)
def test_a_host_may_run_far_ahead_of_its_gpu(job):
    job.succeed(runs_far_ahead, 2, warn_after=SLOW)


def crosses_groups(rank, nccl):
    """For a while only one of the two calls has been made by both hosts."""
    groups = [dist.new_group() for _ in range(2)]
    first = nccl.start(nccl.all_reduce(group=groups[rank]))
    time.sleep(SLOW * rank)
    second = nccl.start(nccl.all_reduce(group=groups[1 - rank]))
    meet("enqueued")
    time.sleep(1.5)
    nccl.complete(first)
    nccl.complete(second)


@on(OLDER)
def test_asynchronous_calls_on_two_groups_may_come_in_any_order(job):
    job.succeed(crosses_groups, 2)


def goes_on_after_a_capture(rank, nccl):
    nccl.timeout = 1
    captures(rank, nccl)
    time.sleep(1.5)
    nccl.timeout = LONG
    call = nccl.start(nccl.all_reduce())
    meet("enqueued")
    time.sleep(SLOW)
    nccl.complete(call)


@on(OLDER)
def test_the_entries_of_a_capture_never_time_out(job):
    job.succeed(goes_on_after_a_capture, 2)


def ends_a_message_unseen(rank, nccl):
    """The message has the number of the last collective, so the counters do not move as it ends."""
    for _ in range(3):
        nccl.complete(nccl.recv(0) if rank else nccl.send(1))
    nccl.complete(nccl.all_reduce())
    nccl.run_watchdog()
    nccl.timeout = SLOW + 1.5
    call = nccl.recv(0) if rank else nccl.send(1)
    time.sleep(SLOW)
    nccl.complete(call)
    time.sleep(2)


@on(OLDER)
def test_a_message_whose_end_no_counter_shows_does_not_time_out(job):
    job.succeed(ends_a_message_unseen, 2)


def passes_uneven_sizes(rank, nccl):
    pieces = [4] * 3 if rank == 0 else []
    calls = [
        nccl.uneven_all_gather([1, 2, 3]),
        nccl.collective("all_to_all", [rank + 1] * 3, [1, 2, 3]),
        nccl.collective("gather", [4], pieces),
        nccl.collective("scatter", pieces, [4]),
    ]
    meet("enqueued")
    time.sleep(1)
    for call in calls:
        nccl.complete(call)


@on(OLDER, NEWER)
def test_sizes_may_differ_where_the_call_allows_it(job):
    job.succeed(passes_uneven_sizes, 3)


def rank_0_leaves_first(rank, nccl):
    """The root's part in a broadcast can end before a slow GPU has reached the call."""
    call = nccl.collective("broadcast", [8], [8])
    meet("enqueued")
    time.sleep(SLOW if rank else 0)
    nccl.complete(call)
    if rank == 0:
        sys.exit(0)


@on(NEWER)
def test_a_rank_may_leave_while_the_last_call_still_runs_on_others(job):
    job.succeed(rank_0_leaves_first, 3)


# Torch's own recorders

CLASSES = {"nccl": "ProcessGroupNCCL", "nccl2": "ProcessGroupNCCL2", "nccl-lazy": "ProcessGroupNCCLLazy"}


def backend_class(name):
    return getattr(torch._C._distributed_c10d, CLASSES[name], None) or pytest.skip(f"this torch lacks {name}")


@pytest.mark.integration
@pytest.mark.parametrize("name", CLASSES)
def test_the_installed_torchs_recorder_can_be_read(name):
    backend_class(name)
    recorder = Recorder(name)
    assert recorder._with_gil and recorder._without_gil, "the native symbol has changed"
    reader = RecorderReader(recorder)
    reader.count(0.0)
    assert reader.read() == reader.read_with_lines() == []
    assert decode_dump(recorder.counters()).pg_status == {}


@pytest.mark.integration
def test_every_nccl_backend_of_the_installed_torch_has_a_recorder():
    classes = [each for each in dist._Backend.__subclasses__() if "GroupNCCL" in each.__name__]
    assert bool(classes) == dist.is_nccl_available()
    for each in classes:
        assert CLASSES[_recorder._RECORDER_NAMES[each.__name__]] == each.__name__


@pytest.mark.parametrize(
    ("name", "variable", "value"),
    [
        ("nccl", "TORCH_FR_BUFFER_SIZE", "0"),
        ("nccl2", "TORCH_FR_BUFFER_SIZE", "0"),
        ("nccl", "TORCH_FR_BUFFER_SIZE", "1000000"),
        ("nccl", "TORCH_NCCL_BLOCKING_WAIT", "1"),
        ("nccl", "TORCH_NCCL_CUDA_EVENT_CACHE", "0"),
    ],
)
def test_a_setting_that_makes_a_recorder_unwatchable_is_named(monkeypatch, name, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UnwatchableError, match=variable):
        Recorder(name)
