"""Deadlocks, and ranks that are elsewhere or frozen."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from jobs import (
    LIMIT,
    LONG,
    all_reduce,
    caught,
    die,
    hold_the_gil_busy,
    line_of,
    own_monitor,
    until,
    verdict_of,
)
from ptrace import needs_ptrace
from tqdm import tqdm

import hangless
from hangless.monitor.local._stack_dump import find_py_spy


def both_send(rank):
    dist.send(torch.ones(1), 1 - rank)
    dist.recv(torch.ones(1), 1 - rank)


@pytest.mark.integration
def test_two_sends_deadlock_as_they_would_on_nccl(jobs):
    assert line_of(both_send, "dist.send") in verdict_of(jobs.run(both_send, 2), "deadlock", ())


def crosses_groups(rank, company=None):
    first, second = dist.new_group(), dist.new_group()
    if company == "helpers":
        bar = tqdm(total=1, file=open(os.devnull, "w"))  # noqa: SIM115
        assert bar.monitor.is_alive()
    elif company and rank == 2:
        threading.Thread(target=time.sleep, args=(company,), name="checkpointer", daemon=True).start()
    if rank == 2:
        dist.barrier(second)
    else:
        all_reduce(first)


@pytest.mark.parametrize("company", [None, "helpers", 1.5])
def test_a_cycle_across_groups_is_raised_once_no_thread_can_break_it(jobs, company):
    message = verdict_of(jobs.run(crosses_groups, 3, company), "deadlock", (2,))
    assert line_of(crosses_groups, "dist.barrier") in message


def test_a_cycle_that_a_thread_might_break_is_logged_and_not_raised(jobs):
    ranks = jobs.start(crosses_groups, 3, LONG)
    until(lambda: "checkpointer" in jobs.output_so_far())
    with pytest.raises(TimeoutError):
        ranks.wait(1.5)
    assert jobs.output_so_far().count("checkpointer") == 1


@pytest.mark.parametrize("setting", ["deadlock_grace", "timeout"])
def test_such_a_cycle_is_raised_in_the_end(jobs, setting):
    settings = {"deadlock_grace": 1} if setting == "deadlock_grace" else {"TIMEOUT": 3}
    verdict_of(jobs.run(crosses_groups, 3, LONG, **settings), "deadlock", (2,))


def ddp_against_barrier(rank):
    other = dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    if rank == 1:
        dist.barrier(other)
    model(torch.ones(4)).sum().backward()


@pytest.mark.uses_dynamo
def test_a_cycle_through_ddps_backward(jobs):
    message = verdict_of(jobs.run(ddp_against_barrier, 3), "deadlock", (1,))
    assert line_of(ddp_against_barrier, "backward()") in message


def load_the_next_batch():
    time.sleep(LONG)


def crunch():
    total = 0
    while True:
        total += 1
        abs(total)
        str(total)


def elsewhere(rank, activity):
    own_monitor()
    if rank == 1:
        activity()
    all_reduce()


@pytest.mark.integration
def test_a_sleeping_rank_is_named_with_its_stack(jobs):
    message = verdict_of(jobs.run(elsewhere, 3, load_the_next_batch, timeout=2, ranks=[0, 2]), "absent", (1,))
    assert line_of(load_the_next_batch, "sleep") in message
    assert "not moving" in message


def test_a_busy_rank_is_shown_to_be_moving(jobs):
    message = verdict_of(jobs.run(elsewhere, 2, crunch, timeout=2, ranks=[0]), "absent", (1,))
    assert "crunch" in message
    assert "not moving" not in message


def stop():
    die(signal.SIGSTOP)


def test_a_stopped_rank(jobs):
    assert "stopped" in verdict_of(jobs.run(elsewhere, 3, stop, timeout=2, ranks=[0, 2]), "frozen", (1,))


def hold_the_gil_in_a_thread():
    threading.Thread(target=hold_the_gil_busy).start()
    time.sleep(LONG)


def without_py_spy(rank, world_size, init_method, activity):
    # The monitor looks beside the interpreter and on the path.
    os.environ["PATH"] = ""
    sys.executable = os.path.realpath(sys.executable)
    assert find_py_spy() is None
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    dist.group.WORLD.set_timeout(timedelta(seconds=2))
    elsewhere(rank, activity)


@pytest.mark.parametrize("activity", [hold_the_gil_busy, hold_the_gil_in_a_thread])
def test_the_line_that_holds_the_gil_is_found_without_ptrace(jobs, activity):
    message = verdict_of(jobs.run(without_py_spy, 2, activity, timeout=None, ranks=[0]), "frozen", (1,))
    assert "GIL" in message
    assert line_of(hold_the_gil_busy, "re.match") in message


class StuckRows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(LONG)  # a read from a dead mount


def use_a_stuck_loader():
    next(iter(torch.utils.data.DataLoader(StuckRows(), num_workers=1)))


@needs_ptrace
def test_py_spy_shows_a_stuck_loader_worker(jobs):
    message = verdict_of(jobs.run(elsewhere, 2, use_a_stuck_loader, timeout=3, ranks=[0]), "absent", (1,))
    assert line_of(StuckRows.__getitem__, "dead mount") in message


@needs_ptrace
def test_py_spy_shows_native_frames(jobs):
    message = verdict_of(jobs.run(elsewhere, 2, load_the_next_batch, timeout=6, ranks=[0]), "absent", (1,))
    assert ("nanosleep" if sys.version_info >= (3, 11) else "select") in message


def chain(rank):
    near, far = dist.new_group([0, 1], timeout=timedelta(seconds=2)), dist.new_group([1, 2])
    if rank == 2:
        time.sleep(LONG)
    all_reduce(far if rank == 1 else near)


def test_everyone_in_a_chain_is_told_about_its_end(jobs):
    verdict_of(jobs.run(chain, 3, ranks=[0, 1]), "absent", (2,))


def never_creates(rank):
    if rank == 0:
        time.sleep(LONG)
    dist.new_group(timeout=timedelta(seconds=1))


def test_a_rank_that_never_creates_the_group(jobs):
    verdict_of(jobs.run(never_creates, 3, ranks=[1, 2]), "absent", (0,))


def never_starts(rank, world_size, init_method):
    if rank != 1:
        limit = timedelta(seconds=1)
        dist.init_process_group("hangless", init_method, limit, world_size, rank)


def test_a_rank_that_never_reaches_hangless(jobs):
    verdict_of(jobs.run(never_starts, 3, timeout=None, ranks=[0, 2]), "absent", (1,))


def misses_the_barrier(rank):
    if rank in (1, 3):
        time.sleep(LONG)
    dist.monitored_barrier(timeout=timedelta(seconds=1))


@pytest.mark.integration
def test_monitored_barrier_names_all_who_did_not_come(jobs):
    verdict_of(jobs.run(misses_the_barrier, 4, ranks=[0, 2]), "absent", (1, 3))


def comes_too_late(rank):
    if rank == 1:
        until(lambda: dist.group.WORLD._group.supervised.verdict)
    return caught(all_reduce)


def test_the_late_rank_gets_the_same_verdict(jobs):
    verdict_of(jobs.run(comes_too_late, 2, timeout=0.5), "absent", (1,))


def outstays_its_grace(rank):
    began = time.monotonic()
    if rank == 1:
        with hangless.grace(1.5, "saving a checkpoint"):
            time.sleep(LONG)
    error = caught(all_reduce)
    assert time.monotonic() - began > 2
    return error


def test_grace_runs_out(jobs):
    message = verdict_of(jobs.run(outstays_its_grace, 2, timeout=1, ranks=[0]), "absent", (1,))
    assert "saving a checkpoint" in message


def forgotten_receive(rank):
    if rank == 1:
        time.sleep(LONG)
    receive = dist.irecv(torch.ones(1), 1)
    alone = dist.new_group([0], use_local_synchronization=True)
    for _ in range(5000):  # Far more than the ring holds.
        all_reduce(alone)
    receive.wait()


def test_a_pending_call_outlives_the_ring(jobs):
    outcomes = jobs.run(forgotten_receive, 2, timeout=1, buffer_size=0, ranks=[0])
    assert line_of(forgotten_receive, "irecv") in verdict_of(outcomes, "absent", (1,))


def floods(rank):
    if rank == 1:
        time.sleep(1)
        die()
    works = [dist.isend(torch.ones(1), 1, tag=tag) for tag in range(3000)]
    works[-1].wait()


def test_a_verdict_comes_with_more_calls_pending_than_the_ring_holds(jobs):
    verdict_of(jobs.run(floods, 2, buffer_size=0, ranks=[0]), "died", (1,))


def slow_once(rank):
    own_monitor()
    dist.barrier()
    time.sleep(2.5 * (rank == 1))  # slow
    all_reduce()
    time.sleep(0.6)


def test_a_slow_rank_gets_one_warning_and_one_line_when_it_comes(jobs):
    assert [outcome.exit_code for outcome in jobs.run(slow_once, 4, warn_after=0.5)] == [0] * 4
    warning, recovery = jobs.output().split("hangless: ")[1:]
    assert line_of(slow_once, "# slow") in warning
    assert len(recovery.strip().splitlines()) == 1


def silent(rank, activity, waited_for):
    own_monitor()
    dist.barrier()
    if rank == 1:
        activity()
    if waited_for:
        all_reduce()
    time.sleep(LONG)


def test_a_silent_watchdog_alone_is_dumped_and_the_rank_lives(jobs):
    ranks = jobs.start(silent, 2, hold_the_gil_busy, False, heartbeat_timeout=1)
    until(lambda: "watchdog" in jobs.output_so_far())
    with pytest.raises(TimeoutError):
        ranks.wait(2, [1])
    output = jobs.output_so_far()
    assert output.count("hangless monitor") == 1
    assert "GIL" in output
    assert line_of(hold_the_gil_busy, "re.match") in output


@pytest.mark.parametrize("activity", [hold_the_gil_busy, stop])
def test_a_rank_that_cannot_receive_its_verdict_is_dumped_and_ended(jobs, activity):
    waiter, frozen = jobs.run(silent, 2, activity, True, timeout=2, heartbeat_timeout=1)
    verdict_of([waiter], "frozen", (1,))
    assert frozen.exit_code == -signal.SIGKILL
    assert "is being ended" in jobs.output()


def test_with_the_heartbeat_off_no_rank_is_ended(jobs):
    ranks = jobs.start(silent, 2, stop, True, timeout=1, heartbeat_timeout="off")
    verdict_of(ranks.wait(LIMIT, [0]), "frozen", (1,))
    with pytest.raises(TimeoutError):
        ranks.wait(1.5, [1])


def polls_a_flood(rank):
    if rank == 1:
        time.sleep(LONG)
    works = [dist.irecv(torch.ones(1), 1, tag=tag) for tag in range(1500)]
    assert not any(work.is_completed() for work in works)
    all_reduce()


def test_polled_calls_leave_room_in_the_ring_for_the_one_that_is_waited_for(jobs):
    verdict_of(jobs.run(polls_a_flood, 2, timeout=1, buffer_size=0, ranks=[0]), "absent", (1,))
