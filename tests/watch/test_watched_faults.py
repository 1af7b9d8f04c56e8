"""Each fault, on stock Gloo under watch."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from jobs import LIMIT, LONG, all_reduce, die, hold_the_gil_busy, is_waiting, line_of, store_on_rank_0
from waiting import until
from watched_jobs import own_monitor, set_timeout

import hangless
from hangless.watch import _wrappers

on_one_host_and_two = pytest.mark.parametrize("hosts", ["", "aab"], ids=["one host", "two hosts"])
TIMEOUT = 3


def step(group=None):
    dist.all_reduce(torch.ones(1024), group=group)


def rank_2_does(rank, fault, timeout=None):
    own_monitor()
    for _ in range(5):
        step()
    if timeout:
        set_timeout(timeout)
    if rank == 2:
        fault()
    step()


def raises():
    raise ValueError("a bad batch")


def raises_behind_finally():
    try:
        raises()
    finally:
        dist.destroy_process_group()


def raises_beside_a_thread():
    threading.Thread(target=time.sleep, args=(LONG,)).start()
    raises()


def exits():
    sys.exit(0)


def exits_unseen():
    os._exit(0)


def destroys_the_group():
    kept = dist.group.WORLD  # So that no connection closes.
    dist.destroy_process_group()
    time.sleep(LONG * bool(kept))


def crashes():
    os.kill(os.getpid(), signal.SIGSEGV)


def dies_with_a_child_holding_its_sockets():
    read_end, _ = os.pipe()
    if os.fork() == 0:
        time.sleep(10)
        os._exit(read_end)
    die()


def aborts():
    hangless.abort(reason="the loss is NaN")
    time.sleep(LONG)


LOSSES = [
    (die, "died", "died of SIGKILL"),
    (crashes, "died", "died of SIGSEGV"),
    (os.abort, "died", "died of SIGABRT"),
    (dies_with_a_child_holding_its_sockets, "died", "died of SIGKILL"),
    (exits, "exited", "after 6 operations"),
    (exits_unseen, "exited", "rank 2 exited"),
    (destroys_the_group, "exited", "destroyed the group"),
    (raises, "raised", "ValueError: a bad batch"),
    (raises_behind_finally, "raised", "ValueError: a bad batch"),
    (raises_beside_a_thread, "raised", "ValueError: a bad batch"),
    (aborts, "aborted", "the loss is NaN"),
]


@on_one_host_and_two
@pytest.mark.parametrize(("fault", "cause", "words"), LOSSES, ids=[row[0].__name__ for row in LOSSES])
def test_a_rank_that_goes_is_named(watched, hosts, fault, cause, words):
    assert words in watched.fail(cause, (2,), rank_2_does, 3, fault)


def learns_late_of_a_failed_call(rank, folder, pids):
    own_monitor()
    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        until(lambda: is_waiting(pids[0], folder, "all_reduce", for_longer_than=1))
        die()
    work = dist.all_reduce(torch.ones(4), async_op=True)
    until(work.is_completed)
    until(lambda: not is_waiting(pids[0], folder, "all_reduce"))
    work.wait()


def test_a_failed_call_keeps_its_wait_although_it_seemed_to_have_ended(watched):
    """The recorder shows only that the call is over. That it failed is known when torch raises."""
    watched.start(learns_late_of_a_failed_call, 2, watched.folder, [0, 0]).wait(LIMIT, [0])
    watched.verdict("died", (1,))
    [failed] = [call for call in watched.reports()[0].snapshot.ranks[0].operations if call.error]
    assert failed.waited >= 1


@pytest.mark.integration
def test_victims_get_torchs_own_error_after_the_verdict(watched):
    outcomes = watched.start(rank_2_does, 3, die).wait(LIMIT, [0, 1])
    [report] = watched.reports()  # It was written before they ended.
    assert [type(outcome.error) for outcome in outcomes] == [RuntimeError] * 2
    assert line_of(step, "all_reduce") in watched.verdict("died", (2,))
    assert watched.jobs.output().count("rank 2 died of SIGKILL") == 1
    assert watched.reports() == [report] and not report.later_verdicts


def serves_the_store_and_dies(rank, world_size, init_method):
    store = store_on_rank_0(rank, world_size, init_method)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    own_monitor()
    dist.barrier()
    if rank == 0:
        die()
    step()


@on_one_host_and_two
def test_rank_0_dies_with_its_store(watched, hosts):
    watched.fail("died", (0,), serves_the_store_and_dies, 3, init=False)


def victims_exit_at_once(rank):
    try:
        rank_2_does(rank, die)
    except RuntimeError:
        os._exit(1)


def test_victims_that_catch_the_error_and_exit_are_not_blamed(watched):
    watched.fail("died", (2,), victims_exit_at_once, 3)


def broadcasts():
    dist.broadcast(torch.ones(1), 0)


def reduces_less():
    dist.all_reduce(torch.ones(512))


def reduces_more():
    dist.all_reduce(torch.ones(4096))


@pytest.mark.integration
@on_one_host_and_two
@pytest.mark.parametrize("fault", [broadcasts, reduces_less, reduces_more])
def test_a_call_of_another_kind_or_size_is_a_mismatch(watched, hosts, fault):
    """Unequal sizes make Gloo abort whichever rank has too little room, which may be an innocent one."""
    message = watched.fail("mismatch", (2,), rank_2_does, 3, fault)
    assert line_of(fault, "dist.") in message
    assert " sum" not in message  # The recorder does not know the reduce op.


def test_ranks_that_stay_blocked_after_the_verdict_do_not_count_as_idle(watched):
    watched.fail("mismatch", (2,), rank_2_does, 3, broadcasts, warn_after=0.5, idle_timeout=1)
    until(lambda: is_waiting(watched.ranks.pids[0], watched.folder, "all_reduce", for_longer_than=4))
    assert "no rank has made a call" not in watched.jobs.output_so_far()
    assert not watched.reports()[0].later_verdicts


def two_differ(rank):
    dist.barrier() if rank else step()


def test_with_no_minority_a_mismatch_names_nobody(watched):
    watched.fail("mismatch", (), two_differ, 2)


def reduces_another_dtype(rank):
    own_monitor()
    dist.all_reduce(torch.ones(8, dtype=torch.int32 if rank == 2 else torch.float32))
    for _ in range(300):
        dist.barrier()


@on_one_host_and_two
def test_another_dtype_is_found_when_the_job_ends(watched, hosts):
    assert [o.exit_code for o in watched.start(reduces_another_dtype, 3).wait(LIMIT)] == [0] * 3
    assert "cannot be trusted" in watched.verdict("mismatch", (2,))


def broadcasts_from_its_own_root(rank):
    set_timeout(TIMEOUT)
    dist.broadcast(torch.ones(4), (rank + 1) % 3)


def test_a_wrong_root_hangs_with_no_culprit(watched):
    assert "the same root" in watched.fail("transport", (), broadcasts_from_its_own_root, 3)


def lists_other_members(rank):
    step(dist.new_group([0, 2] if rank == 2 else [0, 1, 2]))


def test_a_group_with_other_members_is_a_mismatch(watched):
    assert "different members" in watched.fail("mismatch", (2,), lists_other_members, 3)


def receives():
    dist.recv(torch.ones(1), 0)


def creates_a_group():
    dist.new_group()


@pytest.mark.integration
@on_one_host_and_two
@pytest.mark.parametrize("fault", [receives, creates_a_group])
def test_a_cycle_through_a_message_or_a_creation_is_proved(watched, hosts, fault):
    message = watched.fail("deadlock", (2,), rank_2_does, 3, fault)
    assert line_of(fault, "dist.") in message and "No other thread" in message


def crosses_groups(rank, is_async, backends):
    first, second = (dist.new_group(backend=backend) for backend in backends)
    for group in (first, second) if rank < 2 and "hangless" not in backends else ():  # Handles count these.
        dist.send(torch.ones(1), 1, group) if rank == 0 else dist.recv(torch.ones(1), 0, group)
    work = dist.barrier(second, async_op=is_async) if rank == 2 else all_reduce(first, async_op=is_async)
    work.wait()


@pytest.mark.integration
@on_one_host_and_two
@pytest.mark.parametrize("is_async", [False, True])
def test_a_cycle_across_groups_is_proved(watched, hosts, is_async):
    assert "No other thread" in watched.fail("deadlock", (2,), crosses_groups, 3, is_async, ["gloo", "gloo"])


@on_one_host_and_two
def test_a_cycle_across_a_watched_group_and_one_of_ours_is_proved(watched, hosts):
    outcomes = watched.start(crosses_groups, 3, False, ["hangless", "gloo"]).wait(LIMIT, [0, 1])
    watched.verdict("deadlock", (2,))
    assert [outcome.error.verdict.culprits for outcome in outcomes] == [(2,)] * 2


def test_a_stock_group_is_watched_under_our_default_group(jobs):
    outcomes = jobs.run(crosses_groups, 3, False, ["hangless", "gloo"], watch=1, ranks=[0, 1])
    assert [(o.error.verdict.cause, o.error.verdict.culprits) for o in outcomes] == [("deadlock", (2,))] * 2


def both_send(rank):
    for _ in range(3):  # Messages that have arrived must not count as being on their way.
        dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
        dist.send(torch.ones(1), 0) if rank == 1 else dist.recv(torch.ones(1))
    dist.recv(torch.ones(1), 1 - rank)


def test_two_receives_wait_for_each_other(watched):
    watched.fail("deadlock", (), both_send, 2)


def cycle_beside_a_thread(rank):
    if rank == 2:
        threading.Thread(target=time.sleep, args=(LONG,), name="checkpointer", daemon=True).start()
    first, second = (dist.new_group(timeout=timedelta(seconds=5)) for _ in range(2))
    step(second if rank == 2 else first)


def test_a_cycle_that_a_thread_might_break_is_logged_and_then_times_out(watched):
    watched.start(cycle_beside_a_thread, 3)
    assert "possible deadlock" in watched.await_output("checkpointer")
    assert "timeout" in watched.verdict("deadlock", (2,))


def sleeps():
    time.sleep(LONG)


def stops():
    os.kill(os.getpid(), signal.SIGSTOP)


@on_one_host_and_two
@pytest.mark.parametrize(
    ("fault", "cause"), [(sleeps, "absent"), (stops, "frozen"), (hold_the_gil_busy, "frozen")]
)
def test_a_rank_that_stays_away_is_named_in_a_warning_and_at_the_timeout(watched, hosts, fault, cause):
    outcomes = watched.start(rank_2_does, 3, fault, 4, warn_after=1).wait(LIMIT, [0, 1])
    assert watched.reports(), "torch's timeout came before the report"
    message = watched.verdict(cause, (2,))
    warning = "".join(outcome.output for outcome in outcomes).partition("slow wait: ")[2]
    assert warning.startswith("rank 2 ")
    if fault is not stops:  # Only py-spy can read a stopped process.
        where = line_of(fault, "time.sleep" if fault is sleeps else "re.match")
        assert where in message and where in warning.partition("hangless monitor")[0]
    assert not any(report.later_verdicts for report in watched.reports())


def sleeps_in_a_grace():
    with hangless.grace(LONG):
        sleeps()


@pytest.mark.integration
def test_a_grace_stops_the_warning_but_not_torchs_timeout(watched):
    watched.fail("absent", (2,), rank_2_does, 3, sleeps_in_a_grace, TIMEOUT, warn_after=1)
    assert "slow wait" not in watched.jobs.output_so_far()


def chain(rank):
    first = dist.new_group([0, 1], timeout=timedelta(seconds=TIMEOUT))
    second = dist.new_group([1, 2])
    dist.barrier()
    if rank == 2:
        sleeps()
    step(second if rank else first)


def test_a_chain_of_waits_leads_to_the_rank_that_waits_for_nobody(watched):
    watched.fail("absent", (2,), chain, 3)


def root_goes_on(rank):
    """Rank 1 does its part in the gather without a pause, so that it has no reason to sample."""
    set_timeout(TIMEOUT)
    if rank == 2:
        sleeps()
    dist.gather(torch.ones(1), [torch.ones(1) for _ in range(3)] if rank == 0 else None)
    sleeps()


def test_a_rank_that_has_done_its_part_unseen_is_not_blamed(watched):
    watched.fail("absent", (2,), root_goes_on, 3)


def never_creates(rank):
    if rank == 2:
        sleeps()
    dist.new_group(timeout=timedelta(seconds=TIMEOUT))


def test_a_rank_that_never_creates_the_group_is_absent(watched):
    assert "did not join" in watched.fail("absent", (2,), never_creates, 3)


def misses_a_monitored_barrier(rank):
    dist.monitored_barrier()
    if rank == 2:
        sleeps()
    dist.monitored_barrier(timeout=timedelta(seconds=TIMEOUT))


@pytest.mark.integration
def test_the_rank_that_reports_a_monitored_barrier_is_not_blamed(watched):
    watched.fail("absent", (2,), misses_a_monitored_barrier, 3)


def is_slow_to_report_its_error(rank):
    """The sampler meets the exception before the wrapper, which alone knows its call, has dealt with it."""
    recognise = _wrappers.new_peer_error
    _wrappers.new_peer_error = lambda error: (time.sleep(0.3), recognise(error))[1]
    misses_a_monitored_barrier(rank)


def test_a_wrappers_error_is_not_taken_for_that_of_the_last_collective(watched):
    watched.fail("absent", (2,), is_slow_to_report_its_error, 3)


def never_sends(rank):
    group = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
    if rank == 0:
        dist.recv(torch.ones(1), 1, group)
    sleeps()


def test_a_rank_that_never_sends_is_absent(watched):
    assert "the matching send" in watched.fail("absent", (1,), never_sends, 2)


def trains(rank, fault, exits_at_once=False):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    own_monitor()
    for index in range(5):
        if index == 3:
            set_timeout(TIMEOUT + 1)
        if index == 4 and rank == 2:
            fault()
        try:
            model(torch.ones(4)).sum().backward()
        except RuntimeError:
            if exits_at_once:
                os._exit(1)
            raise


@pytest.mark.integration
@pytest.mark.uses_dynamo
@pytest.mark.parametrize(
    ("fault", "cause"), [(die, "died"), (raises, "raised"), (dist.barrier, "mismatch"), (sleeps, "absent")]
)
def test_faults_are_named_while_ddp_waits_inside_torch(watched, fault, cause):
    assert line_of(trains, ".backward()") in watched.fail(cause, (2,), trains, 3, fault)


def goes_on_in_its_handler(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    own_monitor()
    loss = model(torch.ones(4)).sum()
    try:
        die() if rank == 1 else (time.sleep(0.5), loss.backward())
    except RuntimeError:
        time.sleep(LONG)


@pytest.mark.uses_dynamo
def test_a_failed_call_has_the_line_that_raised_and_not_the_handlers(watched):
    message = watched.fail("died", (1,), goes_on_in_its_handler, 2)
    assert line_of(goes_on_in_its_handler, ".backward()") in message


@pytest.mark.uses_dynamo
def test_ranks_that_torchs_timeout_ends_at_once_are_victims(watched):
    assert line_of(sleeps, "time.sleep") in watched.fail("absent", (2,), trains, 3, sleeps, True)


def issues_and_goes_on(rank):
    import torch._inductor  # As any job with an optimizer has. Without it, lines are too slow to look up.

    work = dist.barrier(async_op=True) if rank == 2 else dist.all_reduce(torch.ones(4), async_op=True)
    while not work.is_completed():
        time.sleep(0.01)


@pytest.mark.integration
@pytest.mark.uses_dynamo
def test_a_call_that_no_thread_waits_for_gets_its_line_from_the_recorder(watched):
    message = watched.fail("mismatch", (2,), issues_and_goes_on, 3)
    assert line_of(issues_and_goes_on, "work = ") in message


def all_sleep(rank):
    sleeps()


def test_a_job_that_makes_no_call_gets_a_warning_and_then_a_verdict(watched):
    watched.start(all_sleep, 2, warn_after=1, idle_timeout=3)
    assert line_of(sleeps, "time.sleep") in watched.verdict("absent", ())


def test_a_hung_job_that_is_told_to_stop_gets_the_verdict_on_its_wait(watched):
    ranks = watched.start(rank_2_does, 3, sleeps, warn_after=2.5)
    watched.await_output("slow wait")
    for process in ranks.processes:
        process.send_signal(signal.SIGTERM)
    watched.verdict("absent", (2,))
