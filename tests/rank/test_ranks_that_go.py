"""A rank dies, exits, raises, aborts or is interrupted."""

import ctypes
import os
import pickle
import re
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from jobs import (
    LIMIT,
    LONG,
    all_reduce,
    caught,
    die,
    is_waiting,
    line_of,
    own_monitor,
    store_on_rank_0,
    until,
    verdict_of,
)

import hangless
from hangless.group.rendezvous._local import Meeting


def killed(rank, culprit, number):
    own_monitor()
    dist.all_reduce(torch.ones(2))  # last
    if rank == culprit:
        ctypes.string_at(0) if number == signal.SIGSEGV else die(number)
    all_reduce()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("culprit", "number"), [(1, signal.SIGKILL), (0, signal.SIGSEGV), (2, signal.SIGTERM)]
)
def test_a_killed_rank_is_named_with_its_last_line(jobs, culprit, number):
    ranks = jobs.start(killed, 3, culprit, number)
    message = verdict_of(ranks.wait(LIMIT, {0, 1, 2} - {culprit}), "died", (culprit,))
    assert f"pid {ranks.pids[culprit]}" in message
    assert line_of(killed, "# last") in message
    assert not set(re.findall(r"SIG[A-Z]+", message)) - {number.name}


def test_a_signal_without_a_name_is_given_by_its_number(jobs):
    number = signal.SIGRTMIN + 2
    assert f"died of signal {number}" in verdict_of(jobs.run(killed, 2, 1, number, ranks=[0]), "died", (1,))


def killed_with_the_store(rank, world_size, init_method):
    store = store_on_rank_0(rank, world_size, init_method)
    dist.init_process_group("hangless", store=store, rank=rank, world_size=world_size)
    dist.barrier()
    if rank == 0:
        die()
    error = caught(all_reduce)
    survivors = dist.new_group([1, 2])
    all_reduce(survivors)
    return error


def test_losing_rank_0_and_its_store_harms_only_groups_that_need_it(jobs):
    verdict_of(jobs.run(killed_with_the_store, 3, timeout=None, ranks=[1, 2]), "died", (0,))


def killed_with_a_child(rank):
    if rank == 1:
        if os.fork() == 0:
            time.sleep(5)
            os._exit(0)
        die()
    all_reduce()


def test_a_death_is_seen_although_a_forked_child_lives_on(jobs):
    verdict_of(jobs.run(killed_with_a_child, 2, ranks=[0]), "died", (1,))


def killed_in_a_transfer(rank, kind):
    tensor = torch.ones(8 << 20)
    if rank == 1:
        threading.Timer(0.1, die).start()
    while True:
        if kind == "collective":
            dist.all_reduce(tensor, op=dist.ReduceOp.MAX)
        elif rank == 1:
            dist.send(tensor, 0)
        else:
            dist.recv(tensor, None if kind == "any source" else 1)


@pytest.mark.parametrize("kind", ["collective", "receive", "any source"])
@pytest.mark.full_exit
def test_a_death_in_the_middle_of_a_transfer(jobs, kind):
    verdict_of(jobs.run(killed_in_a_transfer, 2, kind, ranks=[0]), "died", (1,))


def leaves(rank, how):
    own_monitor()
    for _ in range(6):
        all_reduce()
    if rank == 2:
        if how == "destroy":
            dist.destroy_process_group()
            time.sleep(LONG)
        sys.exit(how)
    all_reduce()


@pytest.mark.parametrize("how", ["destroy", 0, 3])
@pytest.mark.full_exit
def test_a_rank_that_leaves_while_needed(jobs, how):
    message = verdict_of(jobs.run(leaves, 3, how, ranks=[0, 1]), "exited", (2,))
    assert "7 operations" in message


def raises(rank, how):
    if how == "thread":
        threading.Thread(target=time.sleep, args=(LONG * (rank == 1),)).start()
    if how == "hook":
        sys.excepthook = lambda *error: None
    try:
        if rank == 1:
            raise KeyError("no such shard")
        all_reduce()
    finally:
        if how == "finally":
            dist.destroy_process_group()


@pytest.mark.integration
@pytest.mark.parametrize("how", ["plain", "finally", "thread", "hook"])
@pytest.mark.full_exit
def test_an_uncaught_exception_reaches_the_peers(jobs, how):
    message = verdict_of(jobs.run(raises, 3, how, ranks=[0, 2]), "raised", (1,))
    assert "KeyError" in message
    assert "no such shard" in message
    assert line_of(raises, "raise KeyError") in message


def hooks_before(rank, world_size, init_method):
    sys.excepthook = lambda kind, *rest: print("the user's hook saw", kind.__name__)
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    if rank == 1:
        raise OSError("disk on fire")
    all_reduce()


@pytest.mark.full_exit
def test_the_users_exception_hook_still_runs(jobs):
    outcomes = jobs.run(hooks_before, 2, timeout=None)
    verdict_of(outcomes[:1], "raised", (1,))
    assert "the user's hook saw OSError" in outcomes[1].output


def aborts(rank, from_thread):
    other = dist.new_group()
    if rank == 1 and from_thread:
        threading.Timer(0.1, hangless.abort, (dist.group.WORLD, "loss is NaN")).start()
        error = caught(dist.recv, torch.ones(1), 0)
    else:
        if rank == 1:
            hangless.abort(dist.group.WORLD, "loss is NaN")  # here
        error = caught(all_reduce)
    all_reduce(other)
    assert caught(dist.barrier).verdict == caught(all_reduce, async_op=True).verdict == error.verdict
    return error


@pytest.mark.parametrize("from_thread", [False, True])
def test_abort_fails_one_group_for_good_and_spares_the_others(jobs, from_thread):
    message = verdict_of(jobs.run(aborts, 3, from_thread), "aborted", (1,))
    assert "loss is NaN" in message
    assert from_thread or line_of(aborts, "# here") in message


def aborts_everything(rank):
    groups = [None, dist.new_group(), dist.new_group()]
    dist.barrier()
    if rank == 0:
        time.sleep(0.1)
        hangless.abort()
    return [caught(dist.barrier, group).verdict.culprits for group in groups]


def test_abort_without_a_group_fails_them_all(jobs):
    assert [outcome.value for outcome in jobs.run(aborts_everything, 2)] == [[(0,)] * 3] * 2


def waits(rank, how):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)) if how == "backward" else None
    if rank == 2:
        time.sleep(LONG)
    if how == "call":
        all_reduce()
    elif how == "work":
        all_reduce(async_op=True).wait()
    elif how == "future in C++":
        work = all_reduce(async_op=True)
        with pytest.raises(RuntimeError, match="rank 0 was interrupted"):  # Torch's own type for a chain.
            work.get_future().then(lambda future: future.wait()).wait()
        work.wait()
    else:
        model(torch.ones(4)).sum().backward()


@pytest.mark.integration
@pytest.mark.parametrize(
    "how", ["call", "work", "future in C++", pytest.param("backward", marks=pytest.mark.uses_dynamo)]
)
@pytest.mark.full_exit
def test_ctrl_c_in_a_wait(jobs, how):
    ranks = jobs.start(waits, 3, how)
    until(
        lambda: (
            is_waiting(ranks.pids[0], jobs.folder, "all_reduce")
            and is_waiting(ranks.pids[1], jobs.folder, "all_reduce")
        )
    )
    ranks.processes[0].send_signal(signal.SIGINT)
    interrupted, peer = ranks.wait(LIMIT, [0, 1])
    assert isinstance(interrupted.error, KeyboardInterrupt), interrupted.traceback
    verdict_of([peer], "aborted", (0,))


def handles_ctrl_c(rank):
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append(True))
    if rank == 0:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    else:
        time.sleep(0.5)
    all_reduce(async_op=True).get_future().wait()
    return seen


def test_a_handler_that_does_not_raise_aborts_nothing(jobs):
    assert jobs.succeed(handles_ctrl_c, 2) == [[True], []]


def runs_until_signalled(rank):
    own_monitor()
    dist.barrier()
    print("running", flush=True)
    while True:
        all_reduce()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.full_exit
def test_a_signal_to_the_whole_job_blames_nobody(jobs, number):
    ranks = jobs.start(runs_until_signalled, 3)
    until(lambda: jobs.output_so_far().count("running") == 3)
    for process in ranks.processes:
        process.send_signal(number)
    for outcome in ranks.wait(LIMIT):
        assert not isinstance(outcome.error, hangless.CollectiveError) or not outcome.error.verdict.culprits
    assert "hangless monitor" not in jobs.output()
    assert not list(jobs.folder.glob("*/report.json"))


def victim_leaves(rank):
    near, far = dist.new_group([1, 2]), dist.new_group([0, 1])
    if rank == 2:
        die()
    if rank == 1:
        return caught(all_reduce, near)
    until(lambda: dist.group.WORLD._group.engine.comm.departed & 2)
    return caught(all_reduce, far)


@pytest.mark.full_exit
def test_a_victim_is_not_blamed_after_it_has_left(jobs):
    verdict_of(jobs.run(victim_leaves, 3, ranks=[0, 1]), "died", (2,))


def test_the_error_is_torchs_kind_and_can_be_pickled():
    error = hangless.CollectiveError(hangless.Verdict(hangless.Cause.DIED, (2,), "rank 2 died"))
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, dist.DistBackendError)
    assert (str(copy), copy.verdict) == ("rank 2 died", error.verdict)
    assert f"{copy.verdict.cause}" == copy.verdict.cause == "died"


def fails_after_a_handled_signal(rank, cause):
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1.5)
    all_reduce()
    if rank == 1:
        if cause == "raised":
            raise OSError("the last checkpoint could not be written")
        die()
    all_reduce()


@pytest.mark.parametrize("cause", ["died", "raised"])
def test_a_signal_that_all_ranks_handled_hides_no_later_fault(jobs, cause):
    verdict_of(jobs.run(fails_after_a_handled_signal, 2, cause, ranks=[0]), cause, (1,))


def aborts_before_a_peer_has_the_group(rank):
    if rank == 1:  # It has the memory, but is slow to take it until the verdict is there.
        poll = Meeting.poll

        def slow_poll(meeting):
            met = poll(meeting)
            until(lambda: not met or dist.group.WORLD._factory.job.registry.open_groups()[-1].early_verdict)
            return met

        Meeting.poll = slow_poll
    group = dist.new_group()
    if rank == 0:
        hangless.abort(group)
    return caught(all_reduce, group)


def test_a_group_that_formed_on_one_rank_forms_on_all(jobs):
    verdict_of(jobs.run(aborts_before_a_peer_has_the_group, 2), "aborted", (0,))
