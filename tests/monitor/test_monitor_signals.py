"""The monitor signals a rank, and never a process that has been given the rank's pid."""

import contextlib
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from waiting import LIMIT

from hangless.monitor._protocol import Peer
from hangless.monitor.local._observer import RankProcess
from hangless.monitor.local._stack_collector import threads_from_outside
from hangless.system._procfs import status_of

# Echoes its input, and writes its stack to standard error on SIGUSR1, as a rank does to its dump file.
PROGRAM = """
import faulthandler, signal, sys
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
faulthandler.register(signal.SIGUSR1, all_threads=False)
for line in sys.stdin:
    print(line, end="", flush=True)
"""


def is_running(child):
    """A process that was sent SIGKILL cannot answer, even if it has not ended yet."""
    with contextlib.suppress(BrokenPipeError):
        child.stdin.write(b"ping\n")
    return child.stdout.readline() == b"ping\n"


@pytest.fixture
def spawn(tmp_path):
    """Starts a process, and returns it with the monitor's handle on it."""
    with contextlib.ExitStack() as stack:

        def start():
            dump = stack.enter_context(open(tmp_path / "dump", "a+b"))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": dump}
            command = [sys.executable, "-S", "-c", PROGRAM]
            child = stack.enter_context(subprocess.Popen(command, bufsize=0, **pipes))
            stack.callback(child.kill)
            assert is_running(child)
            process = RankProcess(Peer(0, child.pid, status_of(child.pid).started))
            process.dump_fd = os.dup(dump.fileno())
            process.header = SimpleNamespace(dump_signal=signal.SIGUSR1, watchdog_thread=0)
            process.ledger = SimpleNamespace(identity=SimpleNamespace(libraries=()), fd=None)
            stack.callback(process.close)
            return child, process

        yield start


def reuse_pid(process, by):
    """Makes it look as if the rank's pid belonged to `by`, a process that started later."""
    process.peer = replace(process.peer, pid=by.pid, started=status_of(by.pid).started - 1)


def test_a_rank_is_killed_through_its_pidfd(spawn):
    rank, process = spawn()
    other, _ = spawn()
    if process.pidfd is None or not hasattr(signal, "pidfd_send_signal"):
        pytest.skip("this kernel or this Python cannot signal through a pidfd")
    reuse_pid(process, by=other)
    process.kill()
    assert rank.wait(LIMIT) == -signal.SIGKILL
    process.kill()  # It is gone, which is no error.
    assert is_running(other)


@pytest.mark.parametrize("lacking", ["kernel", "python"])
def test_without_pidfds_the_start_time_is_checked_before_a_kill(spawn, monkeypatch, lacking):
    rank, process = spawn()
    if lacking == "python":
        monkeypatch.delattr(signal, "pidfd_send_signal", raising=False)
    elif process.pidfd is not None:
        os.close(process.pidfd)
        process.pidfd = None
    peer = process.peer
    reuse_pid(process, by=rank)
    process.kill()
    assert is_running(rank)
    process.peer = peer
    process.kill()
    assert rank.wait(LIMIT) == -signal.SIGKILL


def test_a_process_with_a_reused_pid_is_not_asked_for_its_stack(spawn):
    rank, process = spawn()
    threads_from_outside(process, None)
    assert is_running(rank)  # It has handled the signal by the time that it answers.
    dumped = os.fstat(process.dump_fd).st_size
    assert dumped
    reuse_pid(process, by=rank)
    assert threads_from_outside(process, None) == []
    assert is_running(rank)
    assert os.fstat(process.dump_fd).st_size == dumped
