"""Lets a process wait for an event that another process of its host is still publishing.

A scheduler kills what is left of a job when its tasks have ended, and a container's processes end with its
first one. So whoever publishes holds a shared lock on the job's ledger folder, and those that end the job
wait until nobody does.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterable, Iterator

from hangless.telemetry import _hook

TIMEOUT = _hook.TIMEOUT + 2.0
"""No event is waited for longer than this."""
_POLL_INTERVAL = 0.02
# A waiter holds the lock for an instant at each look, unless it is stopped just then.
_LOCK_TIMEOUT = 0.1


@contextlib.contextmanager
def under_way(folder: str | None) -> Iterator[None]:
    """Has `await_events` wait for this block. It has no effect if the folder is gone."""
    with _locked(folder, fcntl.LOCK_SH, time.monotonic() + _LOCK_TIMEOUT):
        yield


def await_events(folders: Iterable[str | None]) -> None:
    """Returns when the jobs with these ledger folders have no event under way, or after `TIMEOUT`."""
    deadline = time.monotonic() + TIMEOUT
    for folder in folders:
        with _locked(folder, fcntl.LOCK_EX, deadline):
            pass


@contextlib.contextmanager
def _locked(folder: str | None, mode: int, deadline: float) -> Iterator[None]:
    """Runs the block with the lock, or without it if that cannot be had in time."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            fd = os.open(folder or "", os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, fd)
            while not _try_to_lock(fd, mode) and time.monotonic() < deadline:
                time.sleep(_POLL_INTERVAL)
            cleanup.callback(fcntl.flock, fd, fcntl.LOCK_UN)  # A forked child may share the descriptor.
        yield


def _try_to_lock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
