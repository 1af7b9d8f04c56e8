"""The monitor's own output. Its standard error is that of the rank that started it."""

from __future__ import annotations

import contextlib
import os

from hangless.diagnosis._finding import Action, Finding
from hangless.diagnosis._notices import failure_notices
from hangless.monitor.local._observer import Observer
from hangless.monitor.net._messages import GroupFailure
from hangless.record._snapshot import JobSnapshot

_STDERR = 2


class StderrPrinter:
    """Prints verdicts and notices to standard error, until it is told to release that."""

    def __init__(self, observer: Observer) -> None:
        self.is_released = False
        self._observer = observer

    @staticmethod
    def print(*texts: str) -> None:
        """Prints the texts in one write, so that the ranks' output does not come between them."""
        output = "".join(f"hangless monitor: {text}\n" for text in texts)
        with contextlib.suppress(OSError):
            os.write(_STDERR, output.encode(errors="replace"))

    def print_verdict(self, job: JobSnapshot, failure: GroupFailure) -> None:
        """Prints a verdict. Ranks that raise it too may be killed by a launcher before they print it."""
        if self._observer.job.quiet or self._observer.job.launcher_speaks:
            return
        if failure.watched:
            self.print(failure.verdict.message)
            return
        heartbeat_timeouts = {
            rank: process.ledger.identity.heartbeat_timeout
            for rank, process in self._observer.ranks.items()
            if process.ledger
        }
        finding = Finding(Action.RAISE, failure.verdict, frozenset(failure.completed), failure.waiting)
        self.print(failure.verdict.message, *failure_notices(job, finding, heartbeat_timeouts))

    def release(self) -> None:
        """Lets go of standard error. A launcher may wait until nobody holds the pipe that it gave a rank."""
        self.is_released = True
        with contextlib.suppress(OSError), open(os.devnull, "wb") as devnull:
            os.dup2(devnull.fileno(), _STDERR)
