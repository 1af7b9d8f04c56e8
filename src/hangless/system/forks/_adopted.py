"""The caller's handle on a rank that it has adopted."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Callable

# `wait` checks at growing intervals between these, in seconds.
_MIN_CHECK_INTERVAL = 0.0005
_MAX_CHECK_INTERVAL = 0.01


def reap_orphans(is_awaited: Callable[[int], bool]) -> None:
    """Reap the children that have ended, up to the first whose pid another part of this process awaits.

    While this process adopts a rank, it also gets any other descendant whose parent ends just then.
    """
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if is_awaited(ended.si_pid):
                return
            os.waitpid(ended.si_pid, os.WNOHANG)


class AdoptedProcess:
    """A child of this process that `Popen` did not start, with the methods that `Popen` has for one."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        """Reap the process if it has ended, and return its exit code. That is negative for a signal."""
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # SIGCHLD is ignored, so the status is lost. `Popen` also says 0.
                self.returncode = 0
            else:
                if pid:
                    self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        """Wait for the exit code. Raises `subprocess.TimeoutExpired` after `timeout` seconds."""
        began_at = time.monotonic()
        interval = _MIN_CHECK_INTERVAL
        while (code := self.poll()) is None:
            if timeout is not None and time.monotonic() - began_at >= timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(interval)
            interval = min(2 * interval, _MAX_CHECK_INTERVAL)
        return code

    def send_signal(self, number: int) -> None:
        """Signal the process, unless it has ended. Its pid may then be another's."""
        if self.poll() is None:
            os.kill(self.pid, number)
