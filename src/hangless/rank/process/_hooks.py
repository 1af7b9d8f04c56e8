"""Hooks that tell a rank's jobs of signals, uncaught exceptions, exit and fork.

A rank's peers must learn why it left. So however the process ends, its jobs are closed first, with the
exception that ended it.
"""

from __future__ import annotations

import contextlib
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
from hangless.rank._errors import UnseenExit, verdict_behind
from hangless.rank.process import _exit_request
from hangless.rank.process._signals import SignalListener
from hangless.rank.process._stacks import StackDump
from hangless.record._snapshot import Signal
from hangless.system import _sigterm_delay as sigterm_delay
from hangless.telemetry._under_way import await_events

# The functions that catch a child process's exception, so that `sys.excepthook` never sees it.
_CATCHERS = (("/multiprocessing/process.py", "_bootstrap"), ("/torch/multiprocessing/spawn.py", "_wrap"))
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class HookedJob(Protocol):
    """What the hooks call. `Job` describes the members."""

    def on_signal(self, signal: Signal) -> None: ...
    def record_signal(self) -> None: ...
    def has_had_sigterm(self) -> bool: ...
    def await_judgement(self) -> None: ...
    def on_interrupt(self) -> None: ...
    def leave(self, how: str, error: BaseException | None = None) -> None: ...
    def close_after_fork(self) -> None: ...


_jobs: list[HookedJob] = []
_awaited_folders: set[str | None] = set()
"""The ledger folders of the jobs whose `on_verdict` command this process waits for before it exits."""
_dump: StackDump | None = None
_signals: SignalListener | None = None
_hooked_pid: int | None = None
"""The process in which hooks were last installed. A forked child inherits only some of them."""
_lock = threading.RLock()
"""Guards the variables above. It comes before the job lock."""


def stack_dump() -> StackDump:
    """The process's one stack dump, which is set up at its first use."""
    global _dump
    with _lock:
        _dump = _dump or StackDump()
        return _dump


def registered() -> list[HookedJob]:
    """The jobs that are hooked in, oldest first. It is a copy, so no lock is needed."""
    return list(_jobs)


def register(job: HookedJob) -> None:
    """Has the hooks call this job. The first job installs them."""
    global _signals
    with _lock:
        _jobs.append(job)
        _install_hooks()
        if _signals is None and _is_main_thread():  # Python lets no other thread set the wakeup descriptor.
            _signals = SignalListener(_note_signal, _react_to_signal)


def unregister(job: HookedJob) -> None:
    """Takes a job out. After the last, the signals are given back to the program."""
    global _dump, _signals
    with _lock:
        _jobs.remove(job)
        if _jobs:
            return
        if _awaited_folders:  # No watchdog is left to do it.
            sigterm_delay.renew()
        else:
            sigterm_delay.stop()
        if _dump:
            _dump.close()
            _dump = None
        if _signals and _is_main_thread() and _signals.close():
            _signals = None


def await_events_at_exit(ledger_folder: str | None) -> None:
    """Keeps this process from exiting while that job's hook runs. A scheduler would then kill the hook."""
    _awaited_folders.add(ledger_folder)


def delay_sigterm() -> None:
    """Keeps SIGTERM from ending this process before its jobs have their verdicts and the hook has run."""
    with _lock:
        sigterm_delay.start(_before_sigterm)


def _before_sigterm(was_handled: bool) -> None:
    await_signal_notes()
    for job in registered():
        # The signal keeps its time. Or the calls that have waited while its handler ran would look hung.
        if not (was_handled and job.has_had_sigterm()):
            job.on_signal(Signal("SIGTERM", time.monotonic()))
    for job in registered():
        job.record_signal()
    for job in registered():
        job.await_judgement()
    await_events(list(_awaited_folders))


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def await_signal_notes() -> None:
    """Waits until the jobs have noted the signals that have arrived so far."""
    if listener := _signals:
        listener.catch_up()


def _note_signal(number: int) -> None:
    """Runs on the signal listener's thread, whatever the main thread is doing."""
    if number in _STOP_SIGNALS:
        is_final = number == signal.SIGTERM and sigterm_delay.has_ending_handler()
        for job in registered():
            job.on_signal(Signal(signal.Signals(number).name, time.monotonic(), is_final))


def _react_to_signal(number: int) -> None:
    """Runs on the listener's thread too. Unlike `_note_signal`, it takes the job lock."""
    if number not in _STOP_SIGNALS:
        return
    for job in registered():
        job.record_signal()
    if signal.getsignal(number) is signal.default_int_handler:  # So a KeyboardInterrupt is on its way.
        for job in registered():
            job.on_interrupt()


def _close_all(error: BaseException | None) -> None:
    for job in registered():
        job.leave("exited", error)


def at_exit() -> None:
    """Closes the jobs that the program has left open. `c10d/_autoload.py` calls this by its name."""
    request = _exit_request.take()
    # Set by the interpreter even if the program has replaced our hook.
    _close_all(None if _is_interactive() else getattr(sys, "last_value", None) or request)
    _await_end()


def _await_end() -> None:
    """Waits for the hooks of the jobs that have failed, and for a SIGTERM that has been put off."""
    with contextlib.suppress(KeyboardInterrupt):
        await_events(list(_awaited_folders))
        sigterm_delay.stop_at_exit()


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _install_hooks() -> None:
    """Installs the hooks that this process still lacks. The caller holds the lock."""
    global _hooked_pid
    if _hooked_pid is None:
        os.register_at_fork(after_in_child=_after_fork)
        sys.excepthook = functools.partial(_on_uncaught, sys.excepthook)
        _exit_request.watch()
    if _hooked_pid != os.getpid() and multiprocessing.parent_process():
        traceback.format_exc = _closing_jobs_after(traceback.format_exc)
        traceback.print_exc = _closing_jobs_after(traceback.print_exc)
        if multiprocessing.get_start_method(allow_none=True) != "spawn":  # Those skip `atexit`.
            multiprocessing.util.Finalize(None, _at_forked_exit, exitpriority=-100)
    _hooked_pid = os.getpid()


def _on_uncaught(
    previous: Callable[..., Any], kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """Our `sys.excepthook`. Under `hangless run` it prints no verdict, since the launcher prints it once."""
    # The hook may also be called by hand, only to print an exception that was caught.
    is_the_end = getattr(sys, "last_value", None) is error and not _is_interactive()
    try:
        verdict = verdict_behind(error) if is_the_end else None
        launcher_prints_it = verdict is not None and _launcher.hand_over_traceback(error, verdict)
        if not launcher_prints_it:
            previous(kind, error, trace)
    finally:
        if is_the_end:
            _close_all(error)


def _closing_jobs_after(format: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function of `traceback`, so that the jobs are closed when one of `_CATCHERS` calls it.

    Both catchers format the exception, on every version of Python, and before any thread is joined.
    """

    @functools.wraps(format)
    def format_and_close(*args: Any, **named: Any) -> Any:
        caller = sys._getframe(1).f_code
        is_catcher = any(
            caller.co_name == function and caller.co_filename.endswith(file) for file, function in _CATCHERS
        )
        try:
            return format(*args, **named)
        finally:
            if is_catcher:
                _close_all(sys.exc_info()[1])

    return format_and_close


def _at_forked_exit() -> None:
    """Stands in for `at_exit` in a process that `multiprocessing` has forked."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    # Any but a daemon is still to be joined, and may need the groups.
    if all(thread.daemon for thread in others):
        _close_all(UnseenExit())
    _await_end()


def _after_fork() -> None:
    """Runs in every forked child, such as a DataLoader worker. The child is in no job."""
    global _dump, _signals, _lock
    _lock = threading.RLock()  # The thread that held it may not exist here.
    while _jobs:
        _jobs.pop().close_after_fork()
    _awaited_folders.clear()
    if _dump:
        _dump.close()
    if _signals:
        _signals.close(forked=True)
    _dump = None
    _signals = None
