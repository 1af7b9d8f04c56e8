"""What every part of a rank needs to know of its job: who it is, and where it writes things down."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue

from hangless._options import Settings
from hangless.monitor._protocol import JobInfo, Peer
from hangless.rank._call_sites import CallSites
from hangless.rank._errors import departure_with
from hangless.rank._gpus import Gpus
from hangless.rank._links import Links
from hangless.rank._stop_signals import StopSignals
from hangless.record import _layout as layout
from hangless.record._event_settings import EventSettings
from hangless.record._snapshot import Departure
from hangless.record._writer import LedgerWriter
from hangless.system._addresses import local_address
from hangless.telemetry._publisher import Publisher


def _log_warning(text: str) -> None:
    logging.getLogger("hangless").warning(f"hangless: {text}")


class RankContext:
    """One rank's identity and ledger in one job, and the means to reach its watchdog."""

    def __init__(
        self,
        info: JobInfo,
        secret: str,
        settings: Settings,
        ledger: LedgerWriter,
        peers: Sequence[Peer],
        events: EventSettings,
    ) -> None:
        identity = ledger.identity
        self.info = info
        self.settings = settings
        """Those of the rank's first group. Some of them, such as `buffer_size`, hold for the whole rank."""
        self.ledger = ledger
        """Its `lock` is the job lock. A forked child replaces that lock, so keep no reference to it."""
        self.rank = identity.rank
        self.me = Peer(identity.rank, identity.pid, identity.started, ledger.fd)
        self.peers = {peer.rank: peer for peer in (*peers, self.me)}
        """The ranks that are known to be on this host, by global rank."""
        self.sites = CallSites(ledger)
        self.links = Links(ledger, info)
        self.gpus = Gpus(ledger)
        self.signals = StopSignals(ledger, is_under_slurm=info.judges_stops)
        self.events = Publisher(events, _log_warning)
        self.alarm_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        """Writing to it wakes the watchdog. Engines do that too, the native one without the GIL."""
        self.deferred: SimpleQueue[Callable[[], None]] = SimpleQueue()
        """The tasks that the watchdog runs in its next round."""
        self.sample_calls: Callable[[bool], None] = lambda is_urgent: None
        """Brings the watched groups' calls in the ledger up to date. It is told if a verdict is near."""
        self.had_verdict = False
        """Whether any group has failed. Then the ledger is kept when the job ends."""
        self.forked = False
        """Whether this process is a forked child of the rank, and so must leave the job alone."""
        self._secret = secret

    def address(self, purpose: str) -> str:
        """The name of a local socket, which only this job's processes can work out."""
        return local_address(self._secret, purpose)

    def alarm(self) -> None:
        """Wakes the watchdog, which asks for a diagnosis."""
        with self.ledger.lock:  # Or the descriptor could be closed, and its number reused, before the write.
            if self.alarm_fd >= 0:
                os.eventfd_write(self.alarm_fd, 1)

    def alarm_unless_busy(self) -> None:
        """Like `alarm`, but it leaves the news to the next round if another thread holds the job lock."""
        lock = self.ledger.lock
        if lock.acquire(blocking=False):
            try:
                self.alarm()
            finally:
                lock.release()

    def close_alarm(self) -> None:
        with self.ledger.lock:
            fd, self.alarm_fd = self.alarm_fd, -1
        if fd >= 0:
            os.close(fd)

    def defer(self, task: Callable[[], None]) -> None:
        """Has the watchdog run `task` in its next round. It takes no lock, so a finalizer may call it."""
        self.deferred.put(task)

    def departure(self, how: str, error: BaseException | None = None) -> Departure:
        """Describes how this rank is leaving a group or the job, at the user's current line."""
        self.signals.before_departure()
        self.gpus.update(look_now=isinstance(error, Exception))
        site = self.sites.here().site
        libraries = self.ledger.identity.libraries
        return self.links.on_departure(departure_with(how, None if site.by_torch else site, error, libraries))

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Marks the rank as tearing down. Meanwhile the monitor does not end it for a silent watchdog."""
        self.ledger.store(layout.PHASE, layout.CLOSING)
        try:
            yield
        finally:
            self.ledger.store(layout.PHASE, layout.RUNNING)
