"""Lets a process do something before SIGTERM ends it, without a handler that the program could see.

It applies only while the signal has its default action. The process still dies of the signal.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from typing import NamedTuple

from hangless import _native
from hangless.system._threads import start_thread

# The process ends after this many seconds if no Python thread gets to run. That is time enough for another
# process to find out why.
_NOTICE_TIMEOUT = 4
# Otherwise it ends after this many at the latest. Slurm sends SIGKILL after 30, unless told otherwise.
_TIMEOUT = 20


class _Delay(NamedTuple):
    pid: int
    """A forked child has neither the thread nor the timer."""
    before_end: Callable[[bool], None]
    """Its argument says whether a Python handler has had the signal."""


_delay: _Delay | None = None
_thread: threading.Thread | None = None
"""That of the last delay, which it outlasts if the signal has come."""
_ending_handler: object = None


def _current() -> _Delay | None:
    delay = _delay
    return delay if delay and delay.pid == os.getpid() else None


def start(before_end: Callable[[bool], None]) -> None:
    """From now on, SIGTERM runs `before_end` first, on another thread, if that and a timer can be had."""
    global _delay, _thread
    if _current() or _native.has_sigterm_come():
        return
    try:
        _native.delay_sigterm(_NOTICE_TIMEOUT)
        _thread = start_thread("sigterm", _end_on_sigterm, before_end)
    except (OSError, RuntimeError):
        _native.end_sigterm_delay()
    else:
        _delay = _Delay(os.getpid(), before_end)


def renew() -> None:
    """Takes the signal again, if the program has had a handler for it and has given it up."""
    if _current():
        _native.delay_sigterm(_NOTICE_TIMEOUT)


def stop() -> None:
    """SIGTERM ends the process at once again. One that has come already takes its course."""
    global _delay
    if _current():
        _delay = None
        _native.end_sigterm_delay()


def stop_at_exit() -> None:
    """Like `stop`. A process that has had the signal dies of it, although its program has ended meanwhile."""
    stop()
    if _thread and _native.has_sigterm_come():
        _thread.join(_TIMEOUT)


def note_ending_handler(handler: object) -> None:
    """Says that this handler of SIGTERM always finishes with `end_process`. None takes that back."""
    global _ending_handler
    _ending_handler = handler


def has_ending_handler() -> bool:
    """Whether SIGTERM is meant to end the process, although its handler may never get to run."""
    return bool(_current() and _ending_handler) and signal.getsignal(signal.SIGTERM) == _ending_handler


def end_process() -> None:
    """For a handler of SIGTERM: does what the signal would have done without that handler."""
    if delay := _current():
        with contextlib.suppress(KeyboardInterrupt):
            delay.before_end(True)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _end_on_sigterm(before_end: Callable[[bool], None]) -> None:
    if _native.await_sigterm(_TIMEOUT):
        try:
            before_end(False)
        finally:
            if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                signal.raise_signal(signal.SIGTERM)  # On this thread: the main one may be unable to take it.
            else:  # The program has set a handler meanwhile.
                os.kill(os.getpid(), signal.SIGTERM)
