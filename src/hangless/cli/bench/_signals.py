"""Signals a process that is not our child, whose pid may therefore be reused at any moment."""

from __future__ import annotations

import contextlib
import os
import signal

import psutil

from hangless import _native


def send_signal(process: psutil.Process, number: signal.Signals) -> None:
    """Signal `process` if it still exists, and never another process that has been given its pid."""
    with contextlib.suppress(ProcessLookupError, PermissionError, psutil.Error):
        pidfd = _open_pidfd(process.pid)
        if pidfd is None:
            process.send_signal(number)  # The best that is left: psutil compares start times just before.
            return
        try:
            # Checked after the pidfd is open: if the pid is still that process's, so is the pidfd.
            if process.is_running():
                signal.pidfd_send_signal(pidfd, number)
        finally:
            os.close(pidfd)


def _open_pidfd(pid: int) -> int | None:
    """Return None if the process is gone, or if this kernel or this build of Python has no pidfds."""
    if not hasattr(signal, "pidfd_send_signal"):
        return None
    try:
        return _native.pidfd(pid)
    except OSError:
        return None
