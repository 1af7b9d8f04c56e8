"""Runs the user's `on_verdict` command once, with a time limit."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import subprocess
import time

from hangless import _native
from hangless.record import _event_settings, _run_folder
from hangless.record._event_settings import EventSettings

TIMEOUT = 10.0
"""After this the command is killed. A failed job's end waits for it, so it is short."""
_POLL_INTERVAL = 0.02
_KILL_TIMEOUT = 1.0
# The command's standard error is in memory, and is cut short at this size. The warning may quote its end.
_MAX_ERROR_BYTES = 2**20
_MAX_QUOTED_BYTES = 500


class HookError(Exception):
    """The command has failed. The text says how, as in "the command {text}"."""


def run_hook(settings: EventSettings, event: bytes) -> None:
    """Runs the command with the event as its input. Raises HookError unless it exits with 0 in time."""
    with contextlib.ExitStack() as files:
        try:
            # Files and not pipes. A long event would block if the command does not read, and a child that it
            # leaves running would get SIGPIPE. A launcher may also wait for whoever holds one of the job's.
            given = files.enter_context(open(_native.memfd("hangless-event"), "r+b"))
            errors = files.enter_context(open(_native.memfd("hangless-hook-errors"), "rb")).fileno()
            fcntl.fcntl(errors, fcntl.F_SETFL, os.O_APPEND)
            given.write(event)
            given.seek(0)
            process = _start(settings, given.fileno(), errors)
        except OSError as error:
            raise HookError(f"could not be started ({error})") from None
        how = _await_end(process, errors)
        if not how:
            return
        said = os.pread(errors, _MAX_QUOTED_BYTES, max(os.fstat(errors).st_size - _MAX_QUOTED_BYTES, 0))
    last_line = said.decode(errors="replace").strip().rpartition("\n")[2]
    raise HookError(f"{how} ({last_line!r})" if last_line else how)


def _start(settings: EventSettings, stdin: int, stderr: int) -> subprocess.Popen[bytes]:
    assert settings.hook
    private = (_event_settings.VARIABLE, _run_folder.VARIABLE)
    environment = {name: value for name, value in os.environ.items() if name not in private}
    if settings.python_path is not None:
        environment["PYTHONPATH"] = settings.python_path
    return subprocess.Popen(
        settings.hook,
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        cwd=settings.working_folder,
        env=environment,
        start_new_session=True,  # So that its children can be killed with it, and it not with a rank.
    )


def _await_end(process: subprocess.Popen[bytes], errors: int) -> str:
    """Waits for the command, and kills it at its limit. Returns how it has failed, if it has."""
    deadline = time.monotonic() + TIMEOUT
    while (code := process.poll()) is None and time.monotonic() < deadline:
        if os.fstat(errors).st_size > _MAX_ERROR_BYTES:
            os.ftruncate(errors, _MAX_QUOTED_BYTES)  # Not to nothing, in case it writes no more.
        time.sleep(_POLL_INTERVAL)
    if code is None:
        # The group's id cannot have been reused, since its leader has not been reaped.
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(_KILL_TIMEOUT)
        return f"was killed after its limit of {TIMEOUT:g} s"
    if code < 0:
        return f"died of signal {-code}"
    return f"exited with status {code}" if code else ""
