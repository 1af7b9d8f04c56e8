"""Starts the threads that hangless runs inside a rank, and remembers which may run the user's code.

A deadlock is proved only if no other thread of a waiting rank could still issue a collective. So
the stacks that a rank reports leave out our own threads, unless they may run the user's code.

These are the threads. Each name begins with `hangless-`.

    Thread         One for each    What it does
    watchdog       job             writes heartbeats and applies verdicts
    sampler        process         copies the calls of watched groups into the ledger
    signals        process         hears Ctrl-C and SIGTERM
    sigterm        process         under Slurm, ends the process once the monitor has judged the job
    futures        busy callback   runs the user's code
    shm            group           moves calls on one host; it is native
    collectives    group           moves calls between hosts
    reader         remote peer     moves receives
    writer         remote peer     moves sends
    nccl-launcher  CUDA group      creates communicators, which may never return
    nccl-closer    CUDA group      aborts or shuts down NCCL
    abort          NCCL abort      ends the process if its main thread stays stuck
    background     task            blocks on the store, or on Gloo while it connects
    event          event           writes its line, or runs the `on_verdict` command
    discard        shrink          drops stock groups, whose destructors may block
    keeper         keeper          reads the ranks' messages; in a rank only without `hangless run`
    rounds         keeper          agrees on snapshots with the other keepers

Locks are taken from left to right. The job lock is `LedgerWriter.lock`, and the two of NCCL's
state and creation are in `Communicator`.

    process hooks > job > NCCL state, Gate, CUDA captures, NCCL environment
                    job > native drive_lock > native state_lock > native ledger
                    NCCL creation > NCCL state, NCCL environment
    host directory > job
    keeper state > slots

The monitor client's lock, the `Completer`'s and the first-use lock of `Work` are leaves: no other
lock is taken while one is held. `Call.running` and a `Promise`'s claim are one-shot flags.
There is one job lock, and it is reentrant, because a signal handler could take two in either order.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from hangless.system._limits import no_thread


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
    try:
        thread.start()
    except RuntimeError as error:
        if "can't start new thread" not in str(error):  # Python also refuses threads while it shuts down.
            raise
        raise RuntimeError(f"hangless: {no_thread(f'the thread {thread.name}')}") from None
    return thread


def is_ours(thread: threading.Thread) -> bool:
    """Whether hangless started this thread."""
    return isinstance(thread, _OwnThread)


def is_helper(thread: threading.Thread) -> bool:
    """Whether hangless started this thread and it never runs the user's code."""
    return isinstance(thread, _OwnThread) and not thread.may_run_user_code


def frames_of_other_threads() -> dict[int, FrameType]:
    """The innermost frame of every thread but this one, by its ident. Threads of native code are included.

    A caller that kept its own frame would make a reference cycle. That would keep the variables of all
    threads, and so the program's tensors, alive until the garbage collector runs.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def own_thread_names() -> list[bytes]:
    """The kernel's names for this process's threads, including those that Python does not know."""
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has ended.
            names.append((thread / "comm").read_bytes().removesuffix(b"\n"))
    return names
