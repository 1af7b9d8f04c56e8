"""Finds, awaits and ends the monitors of the jobs that a command has started.

A monitor detaches itself, so it is no child of ours. It is recognised by its command line and by a variable
that it inherits from the job's ranks.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time

import psutil

from hangless.cli.bench._signals import send_signal

# A variable that is set for the ranks, with a different value for each job. Their monitor inherits it.
JOB_MARK_VARIABLE = "_HANGLESS_STARTED_FOR"

_HOST_VARIABLE = "HANGLESS_HOST_ID"
# A rank raises TimeoutError if its monitor has not started, or not met another, by then. It is far longer
# than either should take, to leave room for a loaded machine.
_START_TIMEOUT = 60.0
# A monitor that is still there this long after its ranks is killed. It only has a report left to write.
_EXIT_TIMEOUT = 5.0
# In a small job, monitors send a heartbeat at least this often, so one is due this long after they connect.
_FIRST_HEARTBEAT_DELAY = 1.0


def find_monitors(mark: str) -> list[psutil.Process]:
    """The running monitors whose `JOB_MARK_VARIABLE` variable has this value."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_monitor = any("hangless.monitor" in word for word in process.cmdline())
            if is_monitor and process.environ().get(JOB_MARK_VARIABLE) == mark:
                found.append(process)
    return found


def simulate_host(number: int) -> None:
    """Make this rank behave as if it were on the host of that number. Call it before making a group."""
    os.environ[_HOST_VARIABLE] = f"host{number}"


def _is_on_this_host(process: psutil.Process) -> bool:
    """Whether the process is on the same simulated host as this one."""
    with contextlib.suppress(psutil.Error):
        return process.environ().get(_HOST_VARIABLE) == os.getenv(_HOST_VARIABLE)
    return False


def _is_serving(process: psutil.Process) -> bool:
    """Whether a monitor has finished starting. It opens its selector only once it has imported everything."""
    folder = f"/proc/{process.pid}/fd"
    with contextlib.suppress(OSError):
        return any("eventpoll" in os.readlink(f"{folder}/{fd}") for fd in os.listdir(folder))
    return False


def await_monitor() -> psutil.Process:
    """In a rank: wait until its monitor has started, and return it. The start would spoil a timing."""
    deadline = time.monotonic() + _START_TIMEOUT
    monitors: list[psutil.Process] = []
    while time.monotonic() < deadline:
        if not (monitors and all(map(_is_alive, monitors))):  # It forks once as it starts.
            monitors = list(filter(_is_on_this_host, find_monitors(os.environ[JOB_MARK_VARIABLE])))
        if serving := next(filter(_is_serving, monitors), None):
            return serving
        time.sleep(0.005)
    raise TimeoutError(f"the job's monitor did not start within {_START_TIMEOUT:g} s")


def await_other_host(monitor: psutil.Process) -> None:
    """Wait until the monitor has heard from another host's monitor.

    Until then it cannot tell a lost host from one behind a firewall, and its verdicts say less.
    """
    deadline = time.monotonic() + _START_TIMEOUT
    while not any(
        (link.pid, link.status) == (monitor.pid, psutil.CONN_ESTABLISHED)
        for link in psutil.net_connections("tcp")
    ):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the job's monitors did not meet within {_START_TIMEOUT:g} s")
        time.sleep(0.02)
    time.sleep(_FIRST_HEARTBEAT_DELAY)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def end_monitors(mark: str) -> None:
    """Wait for a job's monitors to exit after its ranks have ended, and kill those that stay too long."""
    deadline = time.monotonic() + _EXIT_TIMEOUT
    while monitors := find_monitors(mark):
        if time.monotonic() > deadline:
            for process in monitors:
                send_signal(process, signal.SIGKILL)
            return
        time.sleep(0.02)
