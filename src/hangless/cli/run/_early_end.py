"""Ends an attempt at its verdict. The job will go on from a snapshot, so its ranks have nothing to save."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import time
from collections.abc import Iterable

from hangless import _native
from hangless.cli.run._attempt import Attempt
from hangless.record._verdict import Verdict

# The pause between looks at a healthy job. A rank that ends, or leaves its loop, cuts it short.
_CHECK_INTERVAL = 0.1
# The pause for a while after that, when a verdict may be about to come.
_VERDICT_CHECK_INTERVAL = 0.003
# A verdict comes at once if any rank waits for the one that has failed. After this, the others are ended
# without one, and the verdict is drawn from what they leave.
_VERDICT_TIMEOUT = 1.0
# A killed rank may take seconds to give back its GPU. After this it is left to torchrun.
_KILL_TIMEOUT = 60.0


class EarlyEnd:
    """Waits for the first sign that an attempt has failed, and kills its ranks."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._alert_until = 0.0
        self._changed_at = -1
        self._has_read_twice = False
        self._has_error = False

    def pause(self, hang_ups: socket.socket) -> None:
        """Sleeps until it is time for the next look. `hang_ups` is the keeper's."""
        is_alert = time.monotonic() < self._alert_until
        ready = self._await_any(
            self._attempt.running, _VERDICT_CHECK_INTERVAL if is_alert else _CHECK_INTERVAL, hang_ups
        )
        if hang_ups.fileno() in ready:
            hang_ups.recv(len(self._attempt.pids))
        if ready:
            self._alert_until = time.monotonic() + _VERDICT_TIMEOUT

    def _await_any(self, ranks: Iterable[int], seconds: float, *sockets: socket.socket) -> list[int]:
        """Sleeps until one of the ranks ends or a socket is readable. Returns the descriptors that did."""
        with contextlib.ExitStack() as cleanup:
            poll = select.poll()
            for each in sockets:
                poll.register(each, select.POLLIN)
            for rank in ranks:
                with contextlib.suppress(OSError):  # The kernel may have no pidfds.
                    fd = _native.pidfd(self._attempt.pids[rank])
                    cleanup.callback(os.close, fd)
                    poll.register(fd, select.POLLIN)
            return [fd for fd, _ in poll.poll(seconds * 1000)]

    def has_any_got_error(self) -> bool:
        """Whether a rank has been given the error for a failed group. It reads files only after a change."""
        folder = self._attempt.folder
        with contextlib.suppress(OSError):
            changed_at = folder.path.stat().st_mtime_ns
            # A second change in the same tick of the clock would not show, so each time is read twice.
            if changed_at != self._changed_at or not self._has_read_twice:
                self._has_read_twice = changed_at == self._changed_at
                self._changed_at = changed_at
                self._has_error = any(state.got_error for state in folder.states())
        return self._has_error

    def verdict_on_first_failure(self) -> Verdict | None:
        attempt = self._attempt
        return attempt.verdict_on(attempt.first_failure()[0]) if attempt.failures else None

    def has_waited_for_verdict(self) -> bool:
        """Whether a rank has failed, and there is no more point in waiting for the verdict."""
        attempt = self._attempt
        if not attempt.failures:
            return False
        failed_at = attempt.first_failure()[1].seen_at
        is_awaited = bool(attempt.running and attempt.arrivals())
        return not is_awaited or time.monotonic() > failed_at + _VERDICT_TIMEOUT

    def kill_all(self) -> None:
        """Kills the ranks with their children, and sees them gone, so that new ones can have their GPUs."""
        attempt = self._attempt
        # All are stopped first, so that none sees another die and prints an error about that.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for rank in attempt.pids:
                attempt.send_signal(rank, number)
        deadline = time.monotonic() + _KILL_TIMEOUT
        while attempt.running and time.monotonic() < deadline:
            self._await_any(attempt.running, _CHECK_INTERVAL)
            attempt.note_exits()
