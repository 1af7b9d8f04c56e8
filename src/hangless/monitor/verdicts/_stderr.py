"""What the monitor prints. It has the standard error of the rank that started it."""

from __future__ import annotations

import contextlib
import os

from hangless.diagnosis._finding import Action, Finding
from hangless.diagnosis._notices import failure_notices
from hangless.monitor.local._observer import Observer
from hangless.monitor.net._messages import GroupFailure
from hangless.record._snapshot import JobSnapshot


class StderrPrinter:
    def __init__(self, observer: Observer) -> None:
        self.is_muted = False
        self._observer = observer

    @staticmethod
    def say(*texts: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, "".join(f"hangless monitor: {text}\n" for text in texts).encode(errors="replace"))

    def announce(self, job: JobSnapshot, ruling: GroupFailure) -> None:
        """Said from here as well, since a launcher may kill the ranks before any prints its error."""
        ledgers = {rank: watched.ledger for rank, watched in self._observer.ranks.items()}
        limits = {rank: ledger.identity.heartbeat_timeout for rank, ledger in ledgers.items() if ledger}
        if not (self._observer.job.quiet or self._observer.job.launcher_speaks):
            finding = Finding(Action.RAISE, ruling.verdict, frozenset(ruling.completed), ruling.waiting)
            self.say(ruling.verdict.message, *failure_notices(job, finding, limits))

    def mute(self) -> None:
        """A launcher may wait until nobody holds the pipe that it gave a rank."""
        self.is_muted = True
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
