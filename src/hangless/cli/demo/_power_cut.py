"""Makes a rank's simulated host fall silent without closing the rank's connections, as a power cut would.

The rank is stopped first, so that it cannot start another monitor, and then its monitor is killed. A stopped
rank can do nothing more, so a child of the rank sends both signals: this module, run as a script.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Callable

import psutil

from hangless.cli.bench._monitors import await_monitor
from hangless.cli.bench._signals import send_signal

_WITH_MONITOR = "--with-monitor"
_READY = "ready\n"


def prepare_power_cut(*, with_monitor: bool) -> Callable[[], object]:
    """Start the child now, so that its start-up is not timed. Return the function that cuts the power."""
    command = [sys.executable, "-m", __name__, str(os.getpid())]
    if with_monitor:
        command.append(_WITH_MONITOR)
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert child.stdout
    if child.stdout.readline() != _READY:
        raise RuntimeError(f"the process that should cut the power ended with status {child.wait()}")
    return lambda: child.communicate("now\n")


def _cut_power_when_told(rank_pid: int, with_monitor: bool) -> None:
    rank = psutil.Process(rank_pid)
    if os.getppid() != rank_pid:  # The rank has ended, so its pid may be another process's.
        return
    monitor = await_monitor() if with_monitor else None
    print(_READY, end="", flush=True)
    if not sys.stdin.readline():  # The rank ended before the fault was due.
        return
    send_signal(rank, signal.SIGSTOP)
    if monitor:
        send_signal(monitor, signal.SIGKILL)


if __name__ == "__main__":
    _cut_power_when_told(int(sys.argv[1]), _WITH_MONITOR in sys.argv)
