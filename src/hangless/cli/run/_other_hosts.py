"""What the launchers of a job that uses `steps` tell each other: that an attempt, or the job, is over."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from hangless.compat._world import Store, own_connection
from hangless.record._verdict import Verdict
from hangless.recovery.keeper._hosts import PREFIX, ended_key, replaced_key
from hangless.recovery.keeper._keeper import Keeper
from hangless.system._json import from_json, to_json
from hangless.system._threads import start_thread

RECOVERING_KEY = f"{PREFIX}/in use"
"""Tells a launcher that replaces another that the job uses `steps`, before any of its own ranks has run."""
_STOP_KEY = f"{PREFIX}/stop"
_CHECK_INTERVAL = 0.1
# A launcher that ends waits this long for its last words to be read. The store may be its own.
_FAREWELL_TIMEOUT = 2.0
_JOIN_TIMEOUT = 0.25


class Ending(Struct, frozen=True):
    """Why another launcher has ended the attempt."""

    verdict: Verdict | None = None
    replaced: int | None = None
    """The index of a launcher that has been replaced, before anyone had a verdict."""
    stop_reason: str = ""
    """Why there will be no further attempt, if so."""


class OtherHosts:
    """Follows one attempt in the store. Its thread makes all requests, since any may block for good."""

    def __init__(self, store: Store, keeper: Keeper, lost_after: float) -> None:
        self.ending: Ending | None = None
        self.have_all_finished = False
        self._keeper = keeper
        self._lost_after = lost_after
        self._asked_at: float | None = None
        self._has_failed = False
        self._has_finished = False
        self._requests: queue.SimpleQueue[Callable[[Any], None] | None] = queue.SimpleQueue()
        self._thread = start_thread("hosts", self._run, store)

    @property
    def is_store_lost(self) -> bool:
        asked_at = self._asked_at
        return self._has_failed or (asked_at is not None and time.monotonic() > asked_at + self._lost_after)

    @property
    def stop_reason(self) -> str:
        return self.ending.stop_reason if self.ending else ""

    def _run(self, shared: Store) -> None:
        try:
            self._asked_at = time.monotonic()
            store = own_connection(shared)  # Torch's rendezvous waits inside the store, on the shared one.
            has_announced = False
            while True:
                # Not sooner: a launcher that is still starting its first attempt would think that it is late.
                if not has_announced and self._keeper.has_met.is_set():
                    store.set(RECOVERING_KEY, "")
                    has_announced = True
                self._read(store)
                self._asked_at = None
                try:
                    request = self._requests.get(timeout=_CHECK_INTERVAL)
                except queue.Empty:
                    request = _do_nothing
                if request is None:
                    return
                self._asked_at = time.monotonic()
                request(store)
        except RuntimeError:
            self._has_failed = True

    def _read(self, store: Any) -> None:
        hosts = self._keeper.site.hosts
        if self.stop_reason:
            return
        if store.check([_STOP_KEY]):
            ending = from_json(store.get(_STOP_KEY), Ending)
            with contextlib.suppress(RuntimeError):  # This lets the store's host go, so no answer may come.
                store.add(f"{_STOP_KEY}/read", 1)
            self.ending = ending
        elif hosts.prefix and not self.ending:
            if store.check([ended_key(hosts.prefix)]):
                self.ending = _ending_of(store, hosts.prefix)
            elif self._has_finished:
                self.have_all_finished = store.add(f"{hosts.prefix}/finished", 0) >= hosts.count

    def end_attempt(self, verdict: Verdict | None) -> None:
        """Has the other launchers end their ranks, and come to the next attempt."""

        def request(store: Any) -> None:
            if prefix := self._keeper.site.hosts.prefix:
                if verdict:
                    store.set(f"{prefix}/verdict", to_json(verdict))
                store.add(ended_key(prefix), 1)

        self._requests.put(request)

    def note_finished(self) -> None:
        """Says that all ranks of this host have ended well."""

        def request(store: Any) -> None:
            store.add(f"{self._keeper.site.hosts.prefix}/finished", 1)
            self._has_finished = True

        self._requests.put(request)

    def stop_job(self, verdict: Verdict | None, reason: str) -> None:
        """Has the other launchers end. Waits a moment for them to hear it."""
        deadline = time.monotonic() + _FAREWELL_TIMEOUT

        def request(store: Any) -> None:
            if not store.check([_STOP_KEY]):
                store.set(_STOP_KEY, to_json(Ending(verdict, stop_reason=reason)))
            self._read(store)
            count = self._keeper.site.hosts.count
            while store.add(f"{_STOP_KEY}/read", 0) < count and time.monotonic() < deadline:
                time.sleep(_CHECK_INTERVAL / 4)

        self._requests.put(request)
        self._requests.put(None)
        self._thread.join(_FAREWELL_TIMEOUT + _JOIN_TIMEOUT)

    def close(self) -> None:
        """Ends the thread, after the requests that have been made."""
        self._requests.put(None)
        self._thread.join(_JOIN_TIMEOUT)


def _do_nothing(store: Any) -> None:
    """The request of a turn in which the thread only reads."""


def _ending_of(store: Any, prefix: str) -> Ending:
    if store.check([f"{prefix}/verdict"]):
        return Ending(from_json(store.get(f"{prefix}/verdict"), Verdict))
    if store.check([replaced_key(prefix)]):
        return Ending(replaced=int(store.get(replaced_key(prefix))))
    return Ending()
