"""A monitor that is stopped or stuck is replaced, as a dead one is."""

import os
import signal
import time
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist
from jobs import LIMIT, all_reduce, die, monitors_of, own_monitor, until, verdict_of

import hangless
from hangless.monitor import _start
from hangless.monitor.net import _timing

UNREACHABLE_AFTER = 5.0
# A handler that never returns leaves the monitor asleep, as a dead file system would.
STUCK_ON_SIGUSR1 = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: time.sleep(600)); main()"


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def await_contact():
    """A verdict across hosts shows that their monitors have heard each other."""
    group = dist.new_group()
    if dist.get_rank() == 1:
        hangless.abort(group)
    with pytest.raises(hangless.CollectiveError, match="rank 1 aborted"):
        all_reduce(group)
    all_reduce()


def in_a_grace_without_a_monitor(rank, world_size, init_method, host, number):
    _start._PROGRAM = _start._PROGRAM.replace("main()", STUCK_ON_SIGUSR1)
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    await_contact()
    monitor = own_monitor()
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    if rank == host:
        monitor.send_signal(number)
    if rank == 1:
        with hangless.grace(3600):
            time.sleep(UNREACHABLE_AFTER + 1)
    all_reduce()
    assert has_ended(monitor) == (rank == host)
    if rank == 1:
        die()
    all_reduce()


@pytest.mark.parametrize(("host", "number"), [(1, signal.SIGSTOP), (0, signal.SIGUSR1)])
def test_no_healthy_rank_is_blamed_for_a_silent_monitor(jobs, host, number):
    settings = {"timeout": None, "hosts": "ab", "unreachable_after": UNREACHABLE_AFTER, "ranks": [0]}
    outcomes = jobs.run(in_a_grace_without_a_monitor, 2, host, number, **settings)
    assert "died of SIGKILL" in verdict_of(outcomes, "died", (1,))
    assert jobs.output().count("monitor was lost") == 1


def stops_its_monitor_at_once(rank, world_size, init_method):
    _timing._MAX_STUCK_TIMEOUT = 0.5
    program = _start._PROGRAM
    _start._PROGRAM = program.replace(
        "sys.path[:] =", f"os.kill(os.getpid(), {signal.SIGSTOP:d}); sys.path[:] ="
    )
    dist.init_process_group("hangless", init_method=init_method, rank=rank, world_size=world_size)
    _start._PROGRAM = program
    own_monitor()
    dist.destroy_process_group()


def test_a_monitor_that_is_stopped_while_it_starts_is_replaced_on_one_host_too(jobs):
    [outcome] = jobs.run(stops_its_monitor_at_once, 1, timeout=None)
    assert outcome.exit_code == 0, outcome.traceback
    assert jobs.output().count("monitor was lost") == 1


def leaves_a_stopped_monitor(rank):
    monitor = own_monitor()
    monitor.suspend()
    until(lambda: monitor.status() == psutil.STATUS_STOPPED)


def test_a_stopped_monitor_does_not_outlive_the_job(jobs):
    jobs.succeed(leaves_a_stopped_monitor, 1)
    until(lambda: not jobs.monitors())


def runs_until_told(rank, flags):
    own_monitor()
    dist.barrier()
    (flags / str(os.getpid())).touch()
    until((flags / "finish").exists)
    all_reduce()


def test_a_job_that_is_suspended_with_its_monitors_keeps_them(jobs, tmp_path):
    ranks = jobs.start(runs_until_told, 2, tmp_path, hosts="ab", unreachable_after=6)
    until(lambda: all((tmp_path / str(pid)).exists() for pid in ranks.pids))
    processes = [*monitors_of(jobs.folder), *ranks.processes]
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    time.sleep(2)
    for process in reversed(processes):  # The ranks first, so that they find their monitors stopped.
        process.send_signal(signal.SIGCONT)
        time.sleep(0.05)
    (tmp_path / "finish").touch()
    assert [outcome.exit_code for outcome in ranks.wait(LIMIT)] == [0, 0]
    assert jobs.output() == ""
