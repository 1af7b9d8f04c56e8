"""Healthy programs that look like faults. Each runs on any number of ranks from 2, with `TIMEOUT`."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from jobs import all_reduce, hold_the_gil_asleep
from published import check_only_logged_events_are_left
from torch.distributed.algorithms.join import Join

import hangless

_PAUSE_PROGRAM = """
import signal, sys, time
seconds, *pidfds = sys.argv[1:]
for pidfd in pidfds:
    signal.pidfd_send_signal(int(pidfd), signal.SIGSTOP)
time.sleep(float(seconds))
for pidfd in pidfds:
    signal.pidfd_send_signal(int(pidfd), signal.SIGCONT)
"""


def pause(pids, seconds):
    """Stops these ranks and later resumes them, from a process that is neither a rank nor stopped."""
    pidfds = [os.pidfd_open(pid) for pid in pids]
    command = [sys.executable, "-S", "-c", _PAUSE_PROGRAM, str(seconds), *map(str, pidfds)]
    subprocess.run(command, pass_fds=pidfds, check=True)
    for pidfd in pidfds:
        os.close(pidfd)


def _shorten_timeout(seconds):
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=seconds))


def slow_rank(rank):
    time.sleep(1.2 * (rank == 1))
    all_reduce()


def grace_outlasts_the_timeout(rank):
    _shorten_timeout(2)
    with hangless.grace(30, "evaluating") if rank == 1 else contextlib.nullcontext():
        time.sleep(3 * (rank == 1))
    all_reduce()


def paused_rank(rank):
    if rank == 1:
        pause([os.getpid()], 1.2)
    all_reduce()


def held_gil(rank):
    if rank == 1:
        hold_the_gil_asleep(1.2)
    all_reduce()


def early_exit(rank):
    rest = dist.new_group(range(1, dist.get_world_size()))
    dist.broadcast(torch.ones(1 << 20), 0)
    if rank:
        time.sleep(0.5)
        all_reduce(rest)


def messages_after_a_rank_has_left(rank):
    if rank == 1 and dist.get_world_size() > 2:
        time.sleep(0.5)
        dist.send(torch.ones(1), 2)
    elif rank == 2:
        dist.recv(torch.ones(1))


def different_lines(rank):
    tensor = torch.ones(1)
    if rank == 0:
        dist.broadcast(tensor, 0)
        dist.gather(tensor, [torch.ones(1) for _ in range(dist.get_world_size())])
        dist.barrier()
    else:
        dist.broadcast(tensor, 0)
        dist.gather(tensor)
        dist.barrier()


def uneven_inputs(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    with Join([model]):
        for _ in range(2 + 2 * rank):
            model(torch.ones(4)).sum().backward()


def late_second_thread(rank):
    first, second = dist.new_group(), dist.new_group()
    early, late = (first, second) if rank else (second, first)
    thread = threading.Timer(1.2, all_reduce, (late,))
    thread.start()
    all_reduce(early)
    thread.join()


def wait_with_its_own_timeout(rank):
    first, second = dist.new_group(), dist.new_group()
    if rank == 0:
        work = all_reduce(first, async_op=True)
        with pytest.raises(RuntimeError, match="timed out") as timed_out:
            work.wait(timedelta(seconds=1.2))
        assert not isinstance(timed_out.value, hangless.CollectiveError)
        all_reduce(second)
        work.wait()
    else:
        all_reduce(second)
        all_reduce(first)


def asynchronous_in_different_orders(rank):
    groups = [dist.new_group(), dist.new_group()][:: 1 if rank % 2 else -1]
    works = [all_reduce(groups[0], async_op=True)]
    time.sleep(0.8)
    works.append(all_reduce(groups[1], async_op=True))
    for work in works:
        work.wait()


def receive_posted_long_before(rank):
    _shorten_timeout(2)
    work = dist.irecv(torch.ones(1), 1) if rank == 0 else None
    time.sleep(2.6)
    if rank == 1:
        dist.send(torch.ones(1), 0)
    assert work is None or work.wait()


def own_group_on_each_rank(rank):
    all_reduce(dist.new_group([rank]))
    time.sleep(0.5)
    all_reduce()


def loader_workers_come_and_go(rank):
    for _ in range(2):
        for _ in torch.utils.data.DataLoader(range(4), num_workers=1):
            all_reduce()


def forked_child_calls_a_collective(rank):
    work = all_reduce(async_op=True)
    child = os.fork()
    if child == 0:
        try:
            with pytest.raises(dist.DistBackendError, match="forked child"):
                all_reduce()
            dist.destroy_process_group()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    work.wait()
    all_reduce()


def wall_clock_jumps(rank):
    real = time.time
    time.time = lambda: real() + 86400 * (rank - 0.5)
    slow_rank(rank)


def whole_job_suspended(rank):
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    _shorten_timeout(2.5)
    if rank == 1:
        time.sleep(0.2)
        pause(pids, 3)
    all_reduce()


def own_signal_handlers(rank):
    calls = []
    signal.signal(signal.SIGURG, lambda *_: calls.append(True))
    slow_rank(rank)
    assert not calls


TIMEOUT = 20
PROGRAMS = [
    slow_rank,
    grace_outlasts_the_timeout,
    paused_rank,
    held_gil,
    early_exit,
    messages_after_a_rank_has_left,
    different_lines,
    uneven_inputs,
    late_second_thread,
    wait_with_its_own_timeout,
    asynchronous_in_different_orders,
    receive_posted_long_before,
    own_group_on_each_rank,
    loader_workers_come_and_go,
    forked_child_calls_a_collective,
    wall_clock_jumps,
    whole_job_suspended,
    own_signal_handlers,
]
# A cycle that might yet be broken is logged, though not raised.
MAY_LOG = {late_second_thread, wait_with_its_own_timeout}
# In these, processes exit while others go on.
NEED_THE_FULL_EXIT = {early_exit, messages_after_a_rank_has_left, loader_workers_come_and_go}


def check(jobs, program, size):
    outcomes = jobs.run(
        program, size, timeout=TIMEOUT, call_sites="error", full_exit=program in NEED_THE_FULL_EXIT
    )
    output = jobs.output()
    assert [outcome.exit_code for outcome in outcomes] == [0] * size, output
    assert "aborted" not in output if program in MAY_LOG else output == ""
    check_only_logged_events_are_left(jobs.folder, output)
