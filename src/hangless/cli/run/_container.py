"""The duties of a container's first process, for a `hangless run` that is started as PID 1.

PID 1 inherits every orphan, gets no signal that it does not handle, and takes all other processes with it
when it ends. The launcher cannot see to that itself: it leaves ranks unreaped until it has judged them, and
spends long stretches inside torch. So PID 1 forks, and stays behind.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time

from hangless.cli._terminal import CommandError, print_notice
from hangless.cli.run._termination_log import is_termination_log_empty, write_termination_log
from hangless.diagnosis._text import signal_name

# After the launcher, other processes get this long to end by themselves. A monitor outlives its ranks.
_LINGER_TIMEOUT = 2.0


def leave_pid_1() -> None:
    """If this process is PID 1, return only in a child of it. It must have one thread."""
    if os.getpid() != 1:
        return
    # A signal that is blocked is kept for `sigwait`, even for PID 1 and even without a handler.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, the launcher's status would be lost.
    try:
        if launcher := os.fork():
            os._exit(_serve_as_init(launcher))
        os.setsid()  # Or a signal to the whole group, such as Ctrl-C, would reach the launcher twice.
    except OSError as error:
        raise CommandError(f"the launcher cannot be started: {error}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve_as_init(launcher: int) -> int:
    """Pass signals on and reap orphans until the launcher has ended. Returns the status to exit with."""
    while (code := _reap().get(launcher)) is None:
        number = signal.sigwait(signal.valid_signals())
        if number != signal.SIGCHLD:
            os.kill(launcher, number)  # It is not reaped yet, so the pid is still its own.
    if code < 0:
        notice = f"the launcher died of {signal_name(-code)}"
        if is_termination_log_empty():
            write_termination_log(notice)
        with contextlib.suppress(OSError, SystemExit):  # Nobody reads the output any more.
            print_notice(notice)
    deadline = time.monotonic() + _LINGER_TIMEOUT
    while _has_children() and (remaining := deadline - time.monotonic()) > 0:
        signal.sigtimedwait([signal.SIGCHLD], remaining)
        _reap()
    return 128 - code if code < 0 else code


def _reap() -> dict[int, int]:
    """Reap the children that have ended. Returns their exit codes by pid, negative for a signal."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
