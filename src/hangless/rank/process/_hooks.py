"""What happens to the process as a whole: signals, uncaught exceptions, exit and fork."""

from __future__ import annotations

import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, Protocol

from hangless.rank import _launcher
from hangless.rank._errors import verdict_behind
from hangless.rank.process._signals import SignalListener
from hangless.rank.process._stacks import StackDump
from hangless.record._snapshot import Signal

# The functions that catch a child process's exception, so that `sys.excepthook` never sees it.
_CATCHERS = (("/multiprocessing/process.py", "_bootstrap"), ("/torch/multiprocessing/spawn.py", "_wrap"))


class HookedJob(Protocol):
    """What the hooks call. `Job` describes the members."""

    def on_signal(self, signal: Signal) -> None: ...
    def on_interrupt(self) -> None: ...
    def leave(self, how: str, error: BaseException | None = None) -> None: ...
    def close_after_fork(self) -> None: ...


_jobs: list[HookedJob] = []
_dump: StackDump | None = None
_signals: SignalListener | None = None
_hooked_pid: int | None = None
_lock = threading.RLock()


def stack_dump() -> StackDump:
    global _dump
    with _lock:
        _dump = _dump or StackDump()
        return _dump


def registered() -> list[HookedJob]:
    return list(_jobs)


def register(job: HookedJob) -> None:
    global _signals
    with _lock:
        _jobs.append(job)
        _install_hooks()
        if _signals is None and _is_main_thread():
            _signals = SignalListener(_on_signal)


def unregister(job: HookedJob) -> None:
    global _dump, _signals
    with _lock:
        _jobs.remove(job)
        if _jobs:
            return
        if _dump:
            _dump.close()
            _dump = None
        if _signals and _is_main_thread() and _signals.close():
            _signals = None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _on_signal(number: int) -> None:
    if number not in (signal.SIGINT, signal.SIGTERM):
        return
    for job in registered():
        job.on_signal(Signal(signal.Signals(number).name, time.monotonic()))
    if signal.getsignal(number) is signal.default_int_handler:  # So a KeyboardInterrupt is on its way.
        for job in registered():
            job.on_interrupt()


def _close_all(error: BaseException | None) -> None:
    for job in registered():
        job.leave("exited", error)


def at_exit() -> None:
    # Set by the interpreter even if the program has replaced our hook.
    _close_all(None if _is_interactive() else getattr(sys, "last_value", None))


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _install_hooks() -> None:
    global _hooked_pid
    if _hooked_pid is None:
        os.register_at_fork(after_in_child=_after_fork)
        sys.excepthook = functools.partial(_on_uncaught, sys.excepthook)
    if _hooked_pid != os.getpid() and multiprocessing.parent_process():
        traceback.format_exc = _closing_jobs_after(traceback.format_exc)
        traceback.print_exc = _closing_jobs_after(traceback.print_exc)
        if multiprocessing.get_start_method(allow_none=True) != "spawn":  # Those skip `atexit`.
            multiprocessing.util.Finalize(None, _at_forked_exit, exitpriority=-100)
    _hooked_pid = os.getpid()


def _on_uncaught(
    previous: Callable[..., Any], kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    # The hook may also be called by hand, only to print an exception that was caught.
    is_the_end = getattr(sys, "last_value", None) is error and not _is_interactive()
    try:
        if not (is_the_end and _launcher.is_watching() and verdict_behind(error)):
            previous(kind, error, trace)
    finally:
        if is_the_end:
            _close_all(error)


def _closing_jobs_after(format: Callable[..., Any]) -> Callable[..., Any]:
    """Both catchers format the exception, on every version of Python, and before any thread is joined."""

    @functools.wraps(format)
    def format_and_close(*args: Any, **named: Any) -> Any:
        caller = sys._getframe(1).f_code
        try:
            return format(*args, **named)
        finally:
            if any(caller.co_name == name and caller.co_filename.endswith(file) for file, name in _CATCHERS):
                _close_all(sys.exc_info()[1])

    return format_and_close


def _at_forked_exit() -> None:
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    # Any but a daemon is still to be joined, and may need the groups.
    if all(thread.daemon for thread in others):
        _close_all(None)


def _after_fork() -> None:
    global _dump, _signals, _lock
    _lock = threading.RLock()
    while _jobs:
        _jobs.pop().close_after_fork()
    if _dump:
        _dump.close()
    if _signals:
        _signals.close(forked=True)
    _dump = _signals = None
