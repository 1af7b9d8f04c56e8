"""SIGTERM under Slurm, which kills the monitor with the ranks. All must be said by the time those have ended.

Only Slurm's variable is set here. `tests/slurm/` has the real thing.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from jobs import LONG, all_reduce, die, is_waiting, line_of, meet, own_monitor
from published import Hook, events_in, facts
from waiting import LIMIT, until

import hangless
from hangless.monitor._protocol import STOP_TIMEOUT
from hangless.rank._supervised import SupervisedGroup
from hangless.rank.process import _hooks
from hangless.record._report import read_report
from hangless.recovery.keeper._disk import DiskWriter

TERMINATED = -signal.SIGTERM
CLONE_VFORK = 0x4000


def in_slurm(rank, world_size, init_method, backend, scenario, flags, *args):
    os.environ["SLURM_JOB_ID"] = "4711"
    dist.init_process_group(backend, init_method=init_method, rank=rank, world_size=world_size)
    dist.barrier()
    return scenario(rank, lambda: (flags / f"ready-{rank}").touch(), *args)


@pytest.fixture
def start(jobs, tmp_path):
    """Starts a job, and returns it once each rank has called the function that its scenario is given."""

    def start(scenario, size, *args, backend="hangless", **settings):
        watch = int(backend == "gloo")
        program = in_slurm, size, backend, scenario, tmp_path, *args
        ranks = jobs.start(*program, timeout=None, watch=watch, **settings)
        until(lambda: len(list(tmp_path.glob("ready-*"))) == size)
        return ranks

    return start


def stop(ranks):
    """Signals all ranks that are left, and returns all exit statuses."""
    for process in ranks.processes:
        process.send_signal(signal.SIGTERM)
    return [outcome.exit_code for outcome in ranks.wait(LIMIT)]


def rank_1_hangs(rank, ready, how):
    if how == "exits":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    ready()
    if rank == 1:
        time.sleep(LONG)
    all_reduce()


@pytest.mark.parametrize(
    ("backend", "hosts", "how", "status"),
    [
        ("hangless", "aa", "dies", TERMINATED),
        ("gloo", "ab", "dies", TERMINATED),
        pytest.param("hangless", "ab", "exits", 3, marks=pytest.mark.full_exit),
    ],
)
def test_a_hung_job_has_its_verdict_before_its_ranks_end(jobs, start, tmp_path, backend, hosts, how, status):
    hook = Hook(tmp_path, seconds=1)
    ranks = start(rank_1_hangs, 2, how, backend=backend, hosts=hosts, on_verdict=hook, warn_after=2.5)
    until(lambda: events_in(jobs.folder, kind="warning"))
    assert stop(ranks) == [status] * 2
    assert list(map(facts, hook.runs)) == [("verdict", "absent", [1], None)]
    assert "hangless monitor: rank 1 did not come" in jobs.output_so_far()
    assert "CollectiveError: the whole job was told to stop" not in jobs.output()
    [path] = jobs.folder.glob("*/report.json")
    assert line_of(rank_1_hangs, "time.sleep") in read_report(path).verdict.message
    assert events_in(jobs.folder, kind="verdict") == hook.runs


def is_slow_to_say_why_its_call_failed(rank, ready, call):
    """A handler's exception fails the call, and only then is the reason recorded. This widens that gap."""
    record = SupervisedGroup.on_exception
    SupervisedGroup.on_exception = lambda *args: (time.sleep(1), record(*args))
    signal.signal(signal.SIGTERM, lambda *_: rank == 0 and sys.exit(3))
    ready()
    if rank == 1:
        time.sleep(LONG)
    elif call == "recv":
        dist.recv(torch.ones(1), 1)
    else:
        all_reduce()


@pytest.mark.full_exit
@pytest.mark.parametrize(("hosts", "call"), [("ab", "all_reduce"), ("ab", "recv"), ("aa", "recv")])
def test_a_wait_that_a_handler_cuts_short_is_a_hang_and_no_recovery(jobs, start, hosts, call):
    ranks = start(is_slow_to_say_why_its_call_failed, 2, call, hosts=hosts, warn_after=2.5)
    until(lambda: events_in(jobs.folder, kind="warning"))
    for process in ranks.processes:
        process.send_signal(signal.SIGTERM)
    ranks.wait(LIMIT, [0])
    assert list(map(facts, events_in(jobs.folder, kind="verdict"))) == [("verdict", "absent", [1], None)]
    assert events_in(jobs.folder, kind="recovery") == []


def rank_1_outlasts_the_first_host(rank, ready, monitor_file):
    signal.signal(signal.SIGTERM, lambda *_: rank == 0 and sys.exit(3))
    if rank == 0:
        monitor_file.write_text(str(own_monitor().pid))
    ready()
    if rank == 1:
        time.sleep(LONG)
    all_reduce()


@pytest.mark.full_exit
def test_a_stop_is_not_judged_again_when_the_coordinators_host_ends_first(jobs, start, tmp_path):
    ranks = start(rank_1_outlasts_the_first_host, 2, tmp_path / "monitor", hosts="ab", warn_after=2.5)
    coordinator = psutil.Process(int((tmp_path / "monitor").read_text()))
    until(lambda: events_in(jobs.folder, kind="warning"))
    for process in ranks.processes:
        process.send_signal(signal.SIGTERM)
    ranks.wait(LIMIT, [0])
    coordinator.kill()  # As Slurm does once a node's tasks have ended.
    time.sleep(STOP_TIMEOUT)  # For this long, the next coordinator could judge the signal.
    assert list(map(facts, events_in(jobs.folder, kind="verdict"))) == [("verdict", "absent", [1], None)]
    assert len(list(jobs.folder.glob("*/report.json"))) == 1


def keeps_the_gil(rank, ready):
    ready()
    if rank == 1:  # Unlike a sleep, this wait goes on after a signal.
        lock = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(lock)
    all_reduce()


def test_a_rank_that_keeps_the_gil_is_named_and_still_ends(jobs, start):
    ranks = start(keeps_the_gil, 2, warn_after=2.5)
    until(lambda: events_in(jobs.folder, kind="warning"))
    assert stop(ranks) == [TERMINATED] * 2
    assert list(map(facts, events_in(jobs.folder, kind="verdict"))) == [("verdict", "frozen", [1], None)]


def trains(rank, ready):
    ready()
    while True:
        all_reduce()
        time.sleep(0.01)


@pytest.mark.parametrize(("backend", "hosts"), [("hangless", "aa"), ("gloo", "ab")])
def test_a_job_that_is_moving_ends_soon_and_blames_nobody(jobs, start, backend, hosts):
    ranks = start(trains, 2, backend=backend, hosts=hosts)
    until(lambda: sum(map(catches_sigterm, jobs.monitors())) == len(set(hosts)))
    for monitor in filter(catches_sigterm, jobs.monitors()):  # Some clusters signal every process of a step.
        monitor.send_signal(signal.SIGTERM)
    stopped_at = time.monotonic()
    assert stop(ranks) == [TERMINATED] * 2
    assert time.monotonic() - stopped_at < STOP_TIMEOUT
    assert "hangless monitor" not in jobs.output()
    assert events_in(jobs.folder) == []


def catches_sigterm(process):
    """False for the process that forks a monitor. It has the same command line, and ends at once."""
    mask = "0"
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/status") as status:
        mask = next(line.split()[1] for line in status if line.startswith("SigCgt:"))
    return int(mask, 16) >> (signal.SIGTERM - 1) & 1


def rank_1_dies(rank, ready, is_needed):
    meet("all have left the barrier")
    ready()
    if rank == 1:
        die()
    if not is_needed:
        time.sleep(LONG)
    all_reduce()


@pytest.mark.full_exit
@pytest.mark.parametrize("is_needed", [True, False])
def test_the_sigterm_that_follows_a_failure_waits_for_its_hook(start, tmp_path, is_needed):
    hook = Hook(tmp_path, seconds=2)
    ranks = start(rank_1_dies, 2, is_needed, on_verdict=hook)
    ranks.wait(LIMIT, [1])
    ranks.processes[0].send_signal(signal.SIGTERM)
    ranks.wait(LIMIT)
    assert list(map(facts, hook.runs)) == [("verdict", "died", [1], None)]


def looks_for_a_handler(rank, ready):
    ready()
    seen = signal.getsignal(signal.SIGTERM)
    if (child := os.fork()) == 0:
        time.sleep(LONG)
        os._exit(0)
    os.kill(child, signal.SIGTERM)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    was_caught = catches_sigterm(psutil.Process())
    dist.destroy_process_group()
    until(lambda: "hangless-sigterm" not in [thread.name for thread in threading.enumerate()])
    return seen, status, was_caught, catches_sigterm(psutil.Process())


def test_the_delay_shows_neither_to_the_program_nor_in_its_children_and_ends_with_the_job(start):
    [outcome] = start(looks_for_a_handler, 1).wait(LIMIT)
    assert outcome.value == (signal.SIG_DFL, TERMINATED, True, False)


def signals_itself(rank, ready):
    ready()
    os.kill(os.getpid(), signal.SIGTERM)
    os._exit(0)


def ends_during_the_delay(rank, ready):
    """The signal's thread is held up, as it is while the hook runs."""
    has_come = threading.Event()
    _hooks.await_signal_notes = lambda: (has_come.set(), time.sleep(1))
    ready()
    has_come.wait()


def test_a_program_that_ends_while_the_signal_is_put_off_dies_of_it(start):
    assert stop(start(ends_during_the_delay, 1)) == [TERMINATED]


def test_a_rank_that_signals_itself_ends_there(start):
    assert [outcome.exit_code for outcome in start(signals_itself, 1).wait(LIMIT)] == [TERMINATED]


def saves_slowly(rank, ready, is_signalled_again):
    def write_last(*_, **__):
        time.sleep(3)
        if is_signalled_again:
            os.kill(os.getpid(), signal.SIGTERM)

    DiskWriter.write_last = write_last
    for step in hangless.steps(10**6, model=torch.nn.Linear(2, 2)):
        if step == 3:
            ready()
            time.sleep(LONG if rank == 0 else 0)  # The signal comes long before rank 1 has waited for 2 s.
        all_reduce()


@pytest.mark.parametrize("is_signalled_again", [False, True])
def test_the_time_that_a_snapshot_takes_on_sigterm_is_no_hang(jobs, start, tmp_path, is_signalled_again):
    ranks = start(saves_slowly, 2, is_signalled_again, snapshot_dir=tmp_path / "snapshots")
    until(lambda: is_waiting(ranks.pids[1], jobs.folder, "all_reduce"))
    assert stop(ranks) == [TERMINATED] * 2
    assert "hangless monitor" not in jobs.output()
    assert events_in(jobs.folder) == []


def hangs_in_a_loop_that_saves(rank, ready):
    for step in hangless.steps(10**6, model=torch.nn.Linear(2, 2)):
        if step == 3:
            ready()
            lock = ctypes.create_string_buffer(64)
            for _ in range(2 * rank):
                ctypes.CDLL(None).pthread_mutex_lock(lock)
        all_reduce()


def test_a_hung_job_has_its_verdict_although_no_rank_can_run_the_handler_that_saves(jobs, start, tmp_path):
    ranks = start(
        hangs_in_a_loop_that_saves, 2, backend="gloo", snapshot_dir=tmp_path / "kept", warn_after=2.5
    )
    until(lambda: events_in(jobs.folder, kind="warning"))
    for process in ranks.processes:
        process.send_signal(signal.SIGTERM)
    verdicts = until(lambda: events_in(jobs.folder, kind="verdict"))
    assert list(map(facts, verdicts)) == [("verdict", "absent", [1], None)]


def test_sigterm_to_one_waiting_rank_does_not_blame_the_slow_one(jobs, start):
    ranks = start(rank_1_hangs, 3, "dies", warn_after=2.5)
    until(lambda: events_in(jobs.folder, kind="warning"))
    ranks.processes[0].send_signal(signal.SIGTERM)
    ranks.wait(LIMIT, [0, 2])
    verdicts = until(lambda: events_in(jobs.folder, kind="verdict"))
    assert list(map(facts, verdicts)) == [("verdict", "died", [0], None)]


def restores_the_handler_in_c(rank, ready):
    set_handler = ctypes.PyDLL(None).signal
    set_handler.restype, set_handler.argtypes = ctypes.c_void_p, [ctypes.c_int, ctypes.c_void_p]
    set_handler(signal.SIGTERM, set_handler(signal.SIGTERM, int(signal.SIG_IGN)))
    ready()
    time.sleep(LONG)


def test_a_rank_whose_library_saves_and_restores_the_handler_still_ends(start):
    assert stop(start(restores_the_handler_in_c, 1)) == [TERMINATED]


def waits_as_on_nfs(rank, ready, library):
    """Only a fatal signal ends the wait of CLONE_VFORK."""
    libc = getattr(ctypes, library)(None)
    stack = ctypes.create_string_buffer(1 << 16)
    top = ctypes.c_void_p(ctypes.addressof(stack) + len(stack) - 64 & ~15)
    ready()
    libc.clone(libc.sleep, top, CLONE_VFORK | signal.SIGCHLD, int(LIMIT) + 10)


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_a_rank_in_an_uninterruptible_wait_still_ends(start, library):
    ranks = start(waits_as_on_nfs, 1, library)
    process = psutil.Process(ranks.pids[0])
    until(lambda: process.status() == psutil.STATUS_DISK_SLEEP)
    child = max(process.children(), key=lambda each: (each.create_time(), each.pid))
    try:
        assert stop(ranks) == [TERMINATED]
    finally:
        child.kill()


def outlives_the_signal(rank, ready):
    signal.signal(signal.SIGTERM, lambda *_: None)
    ready()
    if rank == 1:
        time.sleep(5)  # As for a checkpoint.
    dist.barrier()
    dist.destroy_process_group()


def test_a_slow_job_that_outlives_the_signal_gets_no_verdict(jobs, start):
    ranks = start(outlives_the_signal, 2, warn_after=2.5)
    until(lambda: events_in(jobs.folder, kind="warning"))
    assert stop(ranks) == [0, 0]
    assert "hangless monitor" not in jobs.output()
    assert events_in(jobs.folder, kind="verdict") == []
