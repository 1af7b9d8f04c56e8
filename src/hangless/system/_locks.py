"""Locks that belong to the whole process, and so outlive a fork."""

from __future__ import annotations

import os
import threading


def process_lock() -> threading.RLock:
    """A reentrant lock that is free in a forked child, which may lack the thread that held it.

    It is never freed, so make one only for a module or for an object of which the process has one.
    """
    lock = threading.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock
