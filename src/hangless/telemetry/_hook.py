"""Runs the user's `on_verdict` command once, with a time limit."""

from __future__ import annotations

import contextlib
import os
import select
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
# How much of the end of the command's standard error is kept for the warning.
_MAX_ERROR_BYTES = 2000


class HookError(Exception):
    """The command has failed. The text says how, as in "the command {text}"."""


def run_hook(settings: EventSettings, event: bytes) -> None:
    """Runs the command with the event as its input. Raises HookError unless it exits with 0 in time."""
    try:
        process = _start(settings, event)
    except OSError as error:
        raise HookError(f"could not be started ({error})") from None
    assert process.stderr
    with process.stderr:
        said = _follow(process, process.stderr.fileno())
    if process.returncode is None:
        # The group's id cannot have been reused, since its leader has not been reaped.
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(_KILL_TIMEOUT)
        how = f"was killed after its limit of {TIMEOUT:g} s"
    elif process.returncode == 0:
        return
    elif process.returncode < 0:
        how = f"died of signal {-process.returncode}"
    else:
        how = f"exited with status {process.returncode}"
    last_line = said.decode(errors="replace").strip().rpartition("\n")[2]
    raise HookError(f"{how} ({last_line!r})" if last_line else how)


def _start(settings: EventSettings, event: bytes) -> subprocess.Popen[bytes]:
    assert settings.hook
    private = (_event_settings.VARIABLE, _run_folder.VARIABLE)
    environment = {name: value for name, value in os.environ.items() if name not in private}
    if settings.python_path is not None:
        environment["PYTHONPATH"] = settings.python_path
    # A file and not a pipe, which would block on a long event if the command does not read.
    with open(_native.memfd("hangless-event"), "r+b") as standard_input:
        standard_input.write(event)
        standard_input.seek(0)
        # It gets none of the job's pipes, since a launcher may wait for whoever holds one.
        return subprocess.Popen(
            settings.hook,
            stdin=standard_input,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd=settings.working_folder,
            env=environment,
            start_new_session=True,  # So that its children can be killed with it, and it not with a rank.
        )


def _follow(process: subprocess.Popen[bytes], stderr: int) -> bytes:
    """Waits until the command has exited or its time is up. Returns the end of its standard error.

    `communicate` would keep all of that, and would also wait for children that the command has left running.
    """
    deadline = time.monotonic() + TIMEOUT
    readable = select.poll()
    readable.register(stderr, select.POLLIN)
    said = b""
    while True:
        is_over = process.poll() is not None or time.monotonic() > deadline
        if readable.poll(0 if is_over else _POLL_INTERVAL * 1000):
            if more := os.read(stderr, 2**16):
                said = (said + more)[-_MAX_ERROR_BYTES:]
            else:
                readable.unregister(stderr)
        if is_over:
            return said
