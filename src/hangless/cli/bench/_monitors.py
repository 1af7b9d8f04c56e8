"""Finds the monitors of the jobs that a command has started. They are nobody's children."""

from __future__ import annotations

import contextlib
import os
import signal
import time

import psutil

from hangless.cli.bench._signals import send_signal

MARK = "_HANGLESS_STARTED_FOR"
"""A variable of the ranks, with a value of its own for each job. Their monitor inherits it."""

_HOST_VARIABLE = "HANGLESS_HOST_ID"
_START_TIMEOUT = 60.0
_EXIT_TIMEOUT = 5.0
_FIRST_HEARTBEAT_DELAY = 1.0


def find_monitors(mark: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_monitor = any("hangless.monitor" in word for word in process.cmdline())
            if is_monitor and process.environ().get(MARK) == mark:
                found.append(process)
    return found


def simulate_host(number: int) -> None:
    """In a rank, before it makes a group."""
    os.environ[_HOST_VARIABLE] = f"host{number}"


def _is_on_this_host(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.environ().get(_HOST_VARIABLE) == os.getenv(_HOST_VARIABLE)
    return False


def _is_serving(process: psutil.Process) -> bool:
    """A monitor makes its selector once it has imported everything."""
    folder = f"/proc/{process.pid}/fd"
    with contextlib.suppress(OSError):
        return any("eventpoll" in os.readlink(f"{folder}/{fd}") for fd in os.listdir(folder))
    return False


def await_monitor() -> psutil.Process:
    """In a rank: waits until its monitor has started, which takes CPU time that would spoil a timing."""
    deadline = time.monotonic() + _START_TIMEOUT
    monitors: list[psutil.Process] = []
    while time.monotonic() < deadline:
        if not (monitors and all(map(_is_alive, monitors))):  # It forks once as it starts.
            monitors = list(filter(_is_on_this_host, find_monitors(os.environ[MARK])))
        if serving := next(filter(_is_serving, monitors), None):
            return serving
        time.sleep(0.005)
    raise TimeoutError(f"the job's monitor did not start within {_START_TIMEOUT:g} s")


def await_other_host(monitor: psutil.Process) -> None:
    """Waits until it has heard from another host. Before that, verdicts are as plain as behind a firewall."""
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


def see_off_monitors(mark: str) -> None:
    """After the ranks have ended. A monitor then leaves by itself, but may write a report first."""
    deadline = time.monotonic() + _EXIT_TIMEOUT
    while monitors := find_monitors(mark):
        if time.monotonic() > deadline:
            for process in monitors:
                send_signal(process, signal.SIGKILL)
            return
        time.sleep(0.02)


def cpu_seconds(pid: int) -> float:
    """Of all the process's threads. /proc counts in ticks, too coarse for a share below 1%."""
    return time.clock_gettime((~pid << 3) | 2)  # As clock_getcpuclockid(3) makes the id.
