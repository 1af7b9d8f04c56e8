"""Keeps a rank's ledger up to date on the other jobs that its process is in.

A process with a side group is in two jobs, each with its own ledger and monitor. Either may find this rank
late or gone for a reason that lies in the other.

Each job reads the plain attributes of the others, and writes only to its own ledger. So no thread ever waits
for the locks of two jobs.
"""

from __future__ import annotations

import os
import sys
import time

from msgspec.structs import replace

from hangless.diagnosis._linked_text import from_other_job
from hangless.monitor._protocol import JobInfo
from hangless.record import _layout as layout
from hangless.record._frames import sanitize
from hangless.record._notes import Linked
from hangless.record._snapshot import Departure, Link
from hangless.record._verdict import Verdict
from hangless.record._writer import LedgerWriter

# A blocked call renews its time every 20 ms. After this many nanoseconds without that, none is blocked.
_MAX_STALL_GAP = 100_000_000
# Other jobs hear of a wait only after this many nanoseconds, since their monitors then read this whole job.
_MIN_BLOCKED = 300_000_000


class Links:
    """One job's links to the other jobs of its process."""

    def __init__(self, ledger: LedgerWriter, job: JobInfo) -> None:
        self._ledger = ledger
        self._own = Link(
            job.title,
            ledger.identity.rank,
            world_size=job.world_size,
            name=job.name,
            program="" if job.role else program_name(),
            is_home=not job.role,
        )
        """This rank's place in this job, with its latest verdict there."""
        self._is_closed = False
        self._free_at = 0
        self._blocked_at = 0
        """When this rank was last seen not blocked in this job, and blocked for long, in nanoseconds."""
        self._others: list[Links] = []
        self._unwatched: tuple[Link, ...] = ()
        self._noted: tuple[Link, ...] = ()

    @property
    def exist(self) -> bool:
        """Whether the process has been in another job that hangless watches."""
        return bool(self._others)

    @property
    def have_verdict(self) -> bool:
        """Whether the process has received a verdict in one of them."""
        return any(link.verdict for link in self._noted)

    def connect(self, other: Links) -> None:
        """Links the two jobs with each other."""
        for this, that in ((self, other), (other, self)):
            with this._ledger.lock:
                this._others = [*this._still_relevant(), that]
                this.update()

    def add_unwatched(self, link: Link) -> None:
        """Adds a job of which only the name is known."""
        self._unwatched += (link,)
        self.update()

    def close(self) -> None:
        """Tells the other jobs that this one is over."""
        self._is_closed = True
        self._others = []

    def on_verdict(self, verdict: Verdict) -> None:
        """Takes note of a verdict in this job, before any thread raises it."""
        self._own = replace(self._own, verdict=verdict, failed_at=time.monotonic())
        for other in self._others:
            # Now if possible, since the program may answer the error with `os._exit`. The caller holds this
            # job's lock, and so must not wait for another's. That job's watchdog will catch up.
            lock = other._ledger.lock
            if lock.acquire(blocking=False):
                try:
                    other.update()
                finally:
                    lock.release()

    def update(self) -> None:
        """Notes the links, if they have changed."""
        with self._ledger.lock:
            links = tuple(other._own for other in self._others) + self._unwatched
            if links != self._noted:
                self._noted = links
                self._ledger.note(Linked(tuple(map(_for_other_job, links))))

    def exchange(self, stalled_at: int) -> None:
        """Tells the other jobs whether this rank is blocked here, and records whether it is blocked there.

        The watchdog calls this in each round, with the time in the ledger's header.
        """
        now = time.monotonic_ns()
        if now - stalled_at > _MAX_STALL_GAP:
            self._free_at = now
        elif now - self._free_at > _MIN_BLOCKED:
            self._blocked_at = stalled_at
        blocked_elsewhere_at = max((other._blocked_at for other in self._others), default=0)
        self._ledger.store(layout.WAITED_ELSEWHERE_AT, blocked_elsewhere_at)
        self.update()

    def on_departure(self, departure: Departure) -> Departure:
        """Notes the links, and returns the departure with another job's verdict in words for this one."""
        self.update()
        failure = departure.failure
        for link in self._noted:
            if failure and failure.verdict and failure.verdict == link.verdict:
                return replace(departure, failure=replace(failure, verdict=_for_other_job(link).verdict))
        return departure

    def _still_relevant(self) -> list[Links]:
        """The running jobs, and the last that failed. A program may make a side group in every step."""
        failed = [other for other in self._others if other._is_closed and other._own.verdict]
        return [*failed[-1:], *(other for other in self._others if not other._is_closed)]


def program_name() -> str:
    """The name of the script that this process runs. Empty if it runs none."""
    script = sys.argv[0] if sys.argv else ""
    return sanitize(os.path.basename(script), 60) if os.path.isfile(script) else ""


def _for_other_job(link: Link) -> Link:
    """The link with a verdict that another job can raise. There, the culprits have other numbers."""
    if link.verdict is None:
        return link
    return replace(link, verdict=from_other_job(link.verdict, link.title), culprits=link.verdict.culprits)
