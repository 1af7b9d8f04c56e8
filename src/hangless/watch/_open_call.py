"""The record of a watched call that has not finished, and the clock of its wait."""

from __future__ import annotations

import time
from typing import NamedTuple

from hangless import _native
from hangless.record import _layout as layout
from hangless.record._notes import Broken
from hangless.record._writer import LedgerWriter
from hangless.watch._errors import PeerError

_MAX_KEPT_PEERS = 64


class Record(NamedTuple):
    """The arguments of `_native.Entry`, in its order. Times are in nanoseconds."""

    group: int
    seq: int
    kind: int
    site: int
    timeout: int
    waiters: int = 0
    dtype: int = 0
    itemsize: int = 1
    reduce_op: int = 0
    elements: int = 0
    peer: int = layout.NO_PEER
    tag: int = 0
    signature: int = 0
    flags: int = 0
    timed_waiters: int = 0
    issued_at: int = 0
    finished_at: int = 0


def keep_as_last(kept: dict[int, _native.Entry], peer: int, entry: _native.Entry) -> None:
    """Holds a record, which must be pending, in the ring in place of the one before for this peer."""
    entry.hold()
    kept.pop(peer, None)
    kept[peer] = entry
    if len(kept) > _MAX_KEPT_PEERS:
        kept.pop(next(each for each in list(kept) if each != layout.NO_PEER), None)


class OpenCall:
    """One pending record. Its methods do nothing once it has finished, or its ledger is closed."""

    __slots__ = (
        "_ledger",
        "_timed_waiters",
        "_waiters",
        "_was_renewed",
        "entry",
        "error",
        "record",
        "waited",
    )

    def __init__(self, ledger: LedgerWriter, native: _native.Ledger, record: Record) -> None:
        self.record = record
        self.entry = _native.Entry(native, *record)
        self.waited = 0
        self._was_renewed = False
        self.error: PeerError | None = None
        """What torch has raised for it. It then stays pending, until its group has a verdict."""
        self._ledger = ledger
        self._waiters = record.waiters
        self._timed_waiters = record.timed_waiters

    @property
    def waiters(self) -> int:
        return self._waiters

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiters or self._timed_waiters)

    def set_waiters(self, waiters: int, timed_waiters: int) -> None:
        """Writes only what differs, since each write counts as a change of the rank's."""
        if waiters != self._waiters:
            self.entry.add_waiter(False, waiters - self._waiters)
        if timed_waiters != self._timed_waiters:
            self.entry.add_waiter(True, timed_waiters - self._timed_waiters)
        self._waiters = waiters
        self._timed_waiters = timed_waiters

    def set_site(self, site: int) -> None:
        self.rewrite(site=site, flags=self.record.flags & ~layout.LINE_ON_REQUEST)

    def add_flags(self, flags: int) -> None:
        self.record = self.record._replace(flags=self.record.flags | flags)
        self.entry.flag(flags)

    def rewrite(self, **changes: int) -> None:
        """Replaces the record by one with other arguments, which cannot be changed in place."""
        if native := self._ledger.native:
            now = {"waiters": self._waiters, "timed_waiters": self._timed_waiters}
            self.record = self.record._replace(**changes, **now)
            before, self.entry = self.entry, _native.Entry(native, *self.record)
            before.finish(None)  # Second, so that a reader never misses the call.
            if self.error and not self.error.is_timeout:
                self._ledger.note(Broken(self.entry.id, self.error.text))
            self.renew(time.monotonic_ns(), 0)

    def renew(self, now: int, elapsed: int) -> None:
        """Records that the call was still pending at `now`, and has waited `elapsed` longer."""
        # The wait may have begun just before the first round that sees it.
        self.waited += elapsed if self._was_renewed else 0
        self._was_renewed = True
        timeout = self.record.timeout
        # Gloo's timeout starts anew with each message of a call, so only its error shows that it has run
        # out. NCCL's does not, and raises nothing.
        may_time_out = self.record.flags & layout.ON_STREAM or (self.error and self.error.is_timeout)
        self.entry.set_blocked(now, self.waited if may_time_out else min(self.waited, max(0, timeout - 1)))

    def fail(self, error: PeerError) -> None:
        """Keeps the call pending as evidence, although torch has given up on it."""
        self.set_waiters(1, 0)
        age = time.monotonic_ns() - self.record.issued_at if self.record.issued_at else self.waited
        if error.follows_timeout and age >= self.record.timeout:  # Gloo runs a group's calls side by side.
            error = error._replace(is_timeout=True)
        if error.is_timeout:
            if error.timeout:  # The program may have changed the timeout since the group's creation.
                self.rewrite(timeout=int(error.timeout * 1e9))
            self.waited = max(self.waited, self.record.timeout)
        else:
            self._ledger.note(Broken(self.entry.id, error.text))
        self.error = error
        self.renew(time.monotonic_ns(), 0)
