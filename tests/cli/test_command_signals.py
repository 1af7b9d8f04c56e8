"""The commands signal only the processes of their own jobs, even when a pid has been reused.

A test cannot make the kernel reuse a pid. It hands the code the pid of a bystander instead: a process that
the test started, and that must still answer afterwards.
"""

import contextlib
import errno
import os
import select
import signal
import subprocess
import sys

import psutil
import pytest
from waiting import LIMIT, until

from hangless import _native
from hangless.cli.bench import _monitors
from hangless.cli.bench._signals import send_signal
from hangless.cli.demo import _freezer, _power_cut
from hangless.cli.run._supervisor import Supervisor
from hangless.record._run_folder import RunFolder

ECHO = "import os\nwhile data := os.read(0, 1): os.write(1, data)"


@contextlib.contextmanager
def echo_process(*words, program=ECHO, **env):
    command = [sys.executable, "-S", "-c", program, *words]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=os.environ | env, **pipes) as process:
        try:
            assert answers(process)
            yield process
        finally:
            process.kill()


def answers(process):
    process.stdin.write(b"?")
    return select.select([process.stdout], [], [], LIMIT)[0] and process.stdout.read(1) == b"?"


@pytest.fixture
def bystander():
    with echo_process() as process:
        yield process


def no_pidfd(pid):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


@pytest.mark.parametrize("has_pidfds", [True, False])
def test_a_process_is_signalled_and_one_that_is_gone_is_no_error(bystander, monkeypatch, has_pidfds):
    if not has_pidfds:
        monkeypatch.setattr(_native, "pidfd", no_pidfd)
    handle = psutil.Process(bystander.pid)
    send_signal(handle, signal.SIGKILL)
    assert bystander.wait(LIMIT) == -signal.SIGKILL
    send_signal(handle, signal.SIGKILL)


def test_a_pid_that_was_reused_before_the_pidfd_was_opened_is_not_signalled(bystander, monkeypatch):
    with echo_process() as ended:
        handle = psutil.Process(ended.pid)
    pidfd = _native.pidfd(bystander.pid)
    monkeypatch.setattr(_native, "pidfd", lambda pid: pidfd)
    send_signal(handle, signal.SIGKILL)
    assert answers(bystander)


def test_a_pid_that_is_reused_right_after_the_check_is_not_signalled(bystander, monkeypatch):
    with echo_process() as ended:
        pidfd = _native.pidfd(ended.pid)
    monkeypatch.setattr(_native, "pidfd", lambda pid: pidfd)
    send_signal(psutil.Process(bystander.pid), signal.SIGKILL)
    assert answers(bystander)


def test_only_the_jobs_own_monitor_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(_monitors, "_EXIT_TIMEOUT", 0)
    mark = str(tmp_path)
    with (
        echo_process("hangless.monitor", **{_monitors.JOB_MARK_VARIABLE: mark}) as own_monitor,
        echo_process("hangless.monitor", **{_monitors.JOB_MARK_VARIABLE: f"{mark}-other"}) as other_monitor,
        echo_process(**{_monitors.JOB_MARK_VARIABLE: mark}) as no_monitor,
    ):
        _monitors.end_monitors(mark)
        assert own_monitor.wait(LIMIT) == -signal.SIGKILL
        assert answers(other_monitor)
        assert answers(no_monitor)


def run_script(*words, stdin):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=LIMIT, check=True)


@pytest.mark.parametrize("parent_is_gone", [False, True])
def test_the_tracer_freezes_only_threads_of_its_parent(bystander, parent_is_gone):
    parent = bystander.pid if parent_is_gone else os.getpid()
    result = run_script("-I", "-S", _freezer.__file__, parent, stdin=f"{bystander.pid}\n")
    assert result.stdout == f"{os.strerror(errno.ESRCH)}\n"
    assert answers(bystander)


def test_a_power_cut_stops_only_the_rank_that_asked_for_it(bystander):
    assert run_script("-m", _power_cut.__name__, bystander.pid, stdin="now\n").stdout == ""
    assert answers(bystander)


def test_run_kills_no_process_that_is_not_its_child(tmp_path):
    supervisor = Supervisor(RunFolder(tmp_path), keep_survivors=False, shutdown_grace=0)
    with (
        echo_process(program=f"import os\nif os.fork(): os.wait()\n{ECHO}") as child,
        echo_process() as failed,
    ):
        [grandchild] = psutil.Process(child.pid).children()
        grandchild.suspend()  # After a failure, the supervisor kills the ranks that are stopped.
        try:
            psutil.Process(failed.pid).kill()
            until(lambda: psutil.Process(failed.pid).status() == psutil.STATUS_ZOMBIE)
            until(lambda: grandchild.status() == psutil.STATUS_STOPPED)
            with pytest.raises(ChildProcessError):
                supervisor.is_over({0: failed.pid, 1: grandchild.pid}, 2)
            assert grandchild.status() == psutil.STATUS_STOPPED
        finally:
            grandchild.resume()
