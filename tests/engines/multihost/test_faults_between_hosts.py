"""The verdicts, teardown and shrinks of one host, between hosts. `pytest --hosts=aba` spreads all tests."""

import contextlib
import inspect
import os
import signal
import threading
import time

import never_alarms
import psutil
import pytest
import torch
import torch.distributed as dist
from c10d import test_shrink as shrinks
from group import test_teardown as teardown
from jobs import LIMIT, caught, until, verdict_of
from rank import test_mismatches as mismatches
from rank import test_ranks_that_go as going
from rank import test_stalls as stalls

import hangless
from hangless.engines.multihost import _algorithms
from hangless.rank import _watchdog


@pytest.fixture
def hosts():
    return "aba"


def case(test, *args):
    """A test of another file. If it needs the interpreter's teardown there, it gets that here too."""
    module_marks = getattr(inspect.getmodule(test), "pytestmark", [])
    if not isinstance(module_marks, list):
        module_marks = [module_marks]
    marks = [*module_marks, *getattr(test, "pytestmark", [])]
    needs_full_exit = any(mark.name == "full_exit" for mark in marks)
    name = "-".join([test.__name__.removeprefix("test_"), *map(str, args)])
    return pytest.param(test, args, id=name, marks=[pytest.mark.full_exit] if needs_full_exit else [])


@pytest.mark.parametrize(
    ("test", "args"),
    [
        case(going.test_a_killed_rank_is_named_with_its_last_line, 1, signal.SIGKILL),
        case(going.test_a_death_is_seen_although_a_forked_child_lives_on),
        case(going.test_a_death_in_the_middle_of_a_transfer, "collective"),
        case(going.test_a_death_in_the_middle_of_a_transfer, "any source"),
        case(going.test_a_rank_that_leaves_while_needed, "destroy"),
        case(going.test_an_uncaught_exception_reaches_the_peers, "finally"),
        case(going.test_abort_fails_one_group_for_good_and_spares_the_others, True),
        case(going.test_ctrl_c_in_a_wait, "call"),
        case(going.test_ctrl_c_in_a_wait, "backward"),
        case(mismatches.test_with_two_ranks_nobody_is_blamed_and_both_lines_are_shown),
        case(mismatches.test_a_mismatch_does_not_wait_for_a_rank_that_never_comes),
        case(mismatches.test_a_message_that_does_not_fit),
        case(mismatches.test_call_sites_error_catches_a_skipped_call),
        case(stalls.test_two_sends_deadlock_as_they_would_on_nccl),
        case(stalls.test_a_cycle_through_ddps_backward),
        case(stalls.test_a_sleeping_rank_is_named_with_its_stack),
        case(stalls.test_a_stopped_rank),
        case(stalls.test_a_rank_that_never_reaches_hangless),
        case(teardown.test_a_clean_run_prints_nothing_and_leaves_nothing),
        case(teardown.test_pending_work_finishes_and_a_slower_peer_is_unharmed),
        case(teardown.test_a_receive_that_nobody_needed_does_not_wait_for_a_rank_that_left),
        case(teardown.test_create_work_and_destroy_in_random_order),
        case(shrinks.test_it_works_repeatedly_without_rank_0_and_its_store),
        case(shrinks.test_another_rank_dies_during_the_shrink, "after it was admitted"),
        case(shrinks.test_a_healthy_group_shrinks_without_losing_work_or_a_word, False),
        case(shrinks.test_a_subgroup_shrinks_and_keeps_its_global_ranks),
    ],
)
def test_as_on_one_host(jobs, test, args):
    test(jobs, *args)


def test_no_alarm(jobs):
    never_alarms.check(jobs, never_alarms.asynchronous_in_different_orders, 3)


def disagrees_in_every_way(rank):
    errors = []
    for name in mismatches.CASES:
        world = dist.group.WORLD
        dist.distributed_c10d._update_default_pg(dist.new_group())
        errors.append(mismatches.disagrees(rank, name))
        dist.distributed_c10d._update_default_pg(world)
    return [(error.verdict.cause, error.verdict.culprits) for error in errors]


def test_sizes_that_differ_never_reach_gloo(jobs):
    for outcome in jobs.run(disagrees_in_every_way, 4):
        assert outcome.value == [("mismatch", (3,))] * len(mismatches.CASES), outcome.traceback


def aborted_in_a_transfer(rank, kind, flag):
    tensor = torch.ones(2**27)  # Large enough to be still on its way when rank 0 aborts.
    if rank == 1:
        if kind == "never begun":
            os.kill(os.getpid(), signal.SIGSTOP)
        if kind == "receive":
            caught(dist.send, tensor, 0)
        else:
            caught(dist.all_reduce, tensor)
        flag.touch()
        return None
    work = dist.irecv(tensor.zero_(), 1) if kind == "receive" else dist.all_reduce(tensor, async_op=True)
    until(lambda: kind == "never begun" or tensor[0] == (1 if kind == "receive" else 2))
    began = time.monotonic()
    hangless.abort()
    error = caught(work.wait)
    dist.destroy_process_group()
    assert time.monotonic() - began < LIMIT / 3
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("hangless")]
    tensor.fill_(7)
    print("raised", flush=True)
    until(flag.exists)
    assert tensor.eq(7).all()
    return error


@pytest.mark.full_exit  # Gloo is destroyed with a transfer unfinished.
@pytest.mark.parametrize("kind", ["never begun", "collective", "receive"])
def test_nothing_is_written_once_a_call_has_raised(jobs, tmp_path, kind):
    ranks = jobs.start(aborted_in_a_transfer, 2, kind, tmp_path / "over")
    until(lambda: "raised\n" in ranks.output(0) or ranks.processes[0].poll(0) is not None)
    if kind == "never begun":
        until(lambda: psutil.Process(ranks.pids[1]).status() == psutil.STATUS_STOPPED)
        ranks.processes[1].send_signal(signal.SIGCONT)
    verdict_of(ranks.wait(LIMIT, [0]), "aborted", (0,))


def forks(rank):
    work = dist.irecv(torch.empty(1), 1 - rank)
    if not (child := os.fork()):
        with pytest.raises(dist.DistBackendError, match="forked child"):
            dist.barrier()
        raise SystemExit(any(each.raddr for each in psutil.Process().net_connections("tcp")))
    dist.send(torch.ones(1), 1 - rank)
    work.wait()
    dist.barrier()
    return os.waitpid(child, 0)[1]


@pytest.mark.full_exit
def test_a_forked_child_is_refused_and_exits(jobs):
    assert jobs.succeed(forks, 2) == [0, 0]


def outlasts_a_finished_peer(rank):
    _watchdog._DIAGNOSIS_TIMEOUT = 0.5
    if rank == 2:
        algorithms = dist.group.WORLD._group.engine.comm._algorithms
        moved = algorithms._moved
        algorithms._moved = lambda: (time.sleep(0.2), moved())
    _algorithms._STEP_BYTES = 2**18
    # Only rank 2 sends, to rank 0. So rank 1 is done at once, and leaves.
    sends = [2**18 if rank == 2 else 0, 0, 0]
    receives = [0, 0, 2**18 if rank == 0 else 0]
    received = torch.zeros(sum(receives))
    dist.all_to_all_single(received, torch.ones(sum(sends)), receives, sends)
    return bool(received.eq(1).all())


def test_a_slow_call_goes_on_after_a_peer_has_done_its_part_and_left(jobs):
    assert jobs.succeed(outlasts_a_finished_peer, 3, hosts="aab") == [True] * 3


def calls_from_a_handler(rank):
    signal.signal(signal.SIGUSR1, lambda *_: dist.barrier())
    with dist.group.WORLD._group.context.ledger.lock:  # As for a moment in every call.
        signal.raise_signal(signal.SIGUSR1)
    dist.barrier()


def test_a_signal_handler_may_make_a_call_at_any_moment(jobs):
    jobs.succeed(calls_from_a_handler, 2)


def destroys_on_the_engines_thread(rank):
    group = dist.new_group()
    if rank == 0:  # As a finalizer would, when the collector happens to run there.
        group._group.engine.comm._algorithms._moved = group.shutdown
    with contextlib.suppress(hangless.CollectiveError):
        dist.all_reduce(torch.ones(2**18), group=group)
    until(lambda: rank or group._group.supervised.departure)
    dist.barrier()


@pytest.mark.full_exit
def test_a_finalizer_may_destroy_a_group_on_any_thread(jobs):
    assert [outcome.exit_code for outcome in jobs.run(destroys_on_the_engines_thread, 2)] == [0, 0]
