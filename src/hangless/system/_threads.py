"""Starts the threads that hangless runs inside a rank, and remembers which may run the user's code.

A deadlock is proved only if no other thread of a waiting rank could still issue a collective. So
the stacks that a rank reports leave out our own threads, unless they may run the user's code.
"""

from __future__ import annotations

import threading
from collections.abc import Callable


class _OwnThread(threading.Thread):
    """A thread that `start_thread` has started."""

    may_run_user_code = False


def start_thread(
    role: str, target: Callable[..., object], *args: object, may_run_user_code: bool = False
) -> threading.Thread:
    """Runs `target(*args)` on a new thread named `hangless-<role>`.

    It is a daemon, so that one which is stuck cannot keep the process from ending.
    """
    thread = _OwnThread(target=target, args=args, name=f"hangless-{role}", daemon=True)
    thread.may_run_user_code = may_run_user_code  # Before the start, so that no stack sample misses it.
    thread.start()
    return thread


def is_ours(thread: threading.Thread) -> bool:
    """Whether hangless started this thread."""
    return isinstance(thread, _OwnThread)


def is_helper(thread: threading.Thread) -> bool:
    """Whether hangless started this thread and it never runs the user's code."""
    return isinstance(thread, _OwnThread) and not thread.may_run_user_code
