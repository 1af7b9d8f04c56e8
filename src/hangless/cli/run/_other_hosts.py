"""What the launchers of a job that uses `steps` tell each other: that an attempt, or the job, is over.

Each also counts up a *pulse* in the store, and watches that of the launcher before it. So a lost host is
noticed even when no monitor can tell, as before the ranks have a group.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from hangless.compat._world import Store, own_connection
from hangless.diagnosis._text import ranks, seconds
from hangless.record._verdict import Cause, Verdict
from hangless.recovery.keeper._hosts import PREFIX, Sleep, ended_key, replaced_key
from hangless.recovery.keeper._keeper import Keeper
from hangless.recovery.keeper._meeting import Member
from hangless.system._awake_clock import AwakeClock
from hangless.system._json import from_json, to_json
from hangless.system._threads import start_thread

RECOVERING_KEY = f"{PREFIX}/in use"
"""Tells a launcher that replaces another that the job uses `steps`, before any of its own ranks has run."""
_STOP_KEY = f"{PREFIX}/stop"
_CHECK_INTERVAL = 0.1
# The launcher that has the store waits this long for the others to hear that the job is over. One that missed
# it would take the store for lost, and wait for a replacement.
_FAREWELL_TIMEOUT = 5.0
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

    def __init__(self, store: Store, keeper: Keeper, lost_after: float, *, has_store: bool) -> None:
        """`has_store` says that the store may end with this launcher."""
        self.ending: Ending | None = None
        self.have_all_finished = False
        self.has_any_left = False
        """A launcher has ended without waiting for the rest. It is known once all have finished."""
        self._keeper = keeper
        self._hosts = keeper.site.hosts
        self._lost_after = lost_after
        self._has_store = has_store
        self._clock = AwakeClock()  # So that a job which is suspended and resumed loses no host.
        self._asked_at: float | None = None
        self._has_failed = False
        self._has_finished = False
        self._silent: Member | None = None
        self._pulse: tuple[int, float] | None = None
        """The pulse of the launcher before this one, and when it last changed."""
        self._requests: queue.SimpleQueue[Callable[[Any], None] | None] = queue.SimpleQueue()
        self._thread = start_thread("hosts", self._run, store)

    @property
    def is_store_lost(self) -> bool:
        asked_at = self._asked_at
        return self._has_failed or (asked_at is not None and self._clock.now() > asked_at + self._lost_after)

    @property
    def stop_reason(self) -> str:
        return self.ending.stop_reason if self.ending else ""

    @property
    def loss(self) -> Verdict | None:
        """The verdict if the store, or the watched launcher, is silent. The ranks may be healthy even so."""
        if self.is_store_lost:
            return Verdict(Cause.UNREACHABLE, (), "the job's store cannot be reached")
        if lost := self._silent:
            who = f"the launcher of {ranks(lost.ranks)} on {lost.host_name}"
            return Verdict(
                Cause.UNREACHABLE, lost.ranks, f"{who} has been silent for {seconds(self._lost_after)}"
            )
        return None

    # On the thread

    def _run(self, shared: Store) -> None:
        try:
            self._asked_at = self._clock.now()
            store = own_connection(shared)  # Torch's rendezvous waits inside the store, on the shared one.
            has_announced = False
            while True:
                # Not sooner: a launcher that is still starting its first attempt would think that it is late.
                if not has_announced and self._keeper.has_met.is_set():
                    store.set(RECOVERING_KEY, "")
                    has_announced = True
                self._read(store)
                self._asked_at = None
                # The store may go at any moment now, and torch prints a stack for each request that fails.
                if self.stop_reason or self.have_all_finished:
                    return
                try:
                    request = self._requests.get(timeout=_CHECK_INTERVAL)
                except queue.Empty:
                    request = _do_nothing
                if request is None:
                    return
                self._asked_at = self._clock.now()
                request(store)
        except RuntimeError:
            self._has_failed = True

    def _read(self, store: Any) -> None:
        prefix = self._hosts.prefix
        if store.check([_STOP_KEY]):
            self.ending = from_json(store.get(_STOP_KEY), Ending)
            self._take_leave(store)
        elif prefix and not self.ending:
            if store.check([ended_key(prefix)]):
                self.ending = _ending_of(store, prefix)
            elif self._has_finished and self._count_finished(store, prefix) >= self._hosts.count:
                self.has_any_left = store.check([f"{prefix}/left"])
                self.have_all_finished = True
            else:
                self._feel_pulse(store, prefix)

    def _count_finished(self, store: Any, prefix: str) -> int:
        """Adds this host the first time. Its ranks may have ended before its keeper knew the attempt."""
        is_first = store.add(_finished_key(prefix, self._hosts.index), 1) == 1
        return int(store.add(f"{prefix}/finished", int(is_first)))

    def _take_leave(self, store: Any) -> None:
        keys = [f"{_STOP_KEY}/read by {index}" for index in range(self._hosts.count)]
        store.set(keys[self._hosts.index], "")  # It needs no answer, which might never come.
        deadline = time.monotonic() + _FAREWELL_TIMEOUT
        while self._has_store and not store.check(keys) and time.monotonic() < deadline:
            time.sleep(_CHECK_INTERVAL / 4)

    def _feel_pulse(self, store: Any, prefix: str) -> None:
        store.add(f"{prefix}/pulse {self._hosts.index}", 1)
        members = self._keeper.members
        if not members:  # The other may not have come yet.
            return
        before = (self._hosts.index - 1) % self._hosts.count
        asked_at = self._clock.now()  # Before the request, so that a slow store does not count as silence.
        pulse = store.add(f"{prefix}/pulse {before}", 0)
        if self._pulse is None or pulse != self._pulse[0]:
            self._pulse = pulse, self._clock.now()
            self._silent = None
        elif asked_at > self._pulse[1] + self._lost_after:
            # One whose ranks have finished may have grown tired of waiting for the rest.
            self._silent = None if store.check([_finished_key(prefix, before)]) else members[before]

    # The launcher's requests

    def end_attempt(self, verdict: Verdict | None) -> None:
        """Has the other launchers end their ranks, and come to the next attempt."""

        def request(store: Any) -> None:
            if prefix := self._hosts.prefix:
                if verdict:
                    store.compare_set(f"{prefix}/verdict", "", to_json(verdict))  # The first cause wins.
                store.add(ended_key(prefix), 1)

        self._requests.put(request)

    def note_finished(self) -> None:
        """Says that all ranks of this host have ended well."""
        self._has_finished = True
        self._requests.put(_do_nothing)

    def leave(self) -> None:
        """Says that this launcher, whose ranks have finished, waits no longer for the others."""
        self._requests.put(lambda store: store.set(f"{self._hosts.prefix}/left", ""))
        self.catch_up()

    def catch_up(self) -> None:
        """Waits a moment for the requests that have been made, and for the news that the store has now."""
        if self._thread.is_alive() and not self.is_store_lost:
            done = threading.Event()
            self._requests.put(_do_nothing)  # Each request is followed by a reading.
            self._requests.put(lambda store: done.set())
            done.wait(_JOIN_TIMEOUT)

    def await_requests(self, sleep: Sleep) -> None:
        """Waits until the store has got the requests that have been made, or has failed."""
        done = threading.Event()
        self._requests.put(lambda store: done.set())
        while self._thread.is_alive() and not done.wait(_CHECK_INTERVAL):
            sleep(0)

    def stop_job(self, verdict: Verdict | None, reason: str) -> None:
        """Has the other launchers end. If the store is this one's, it waits for them to hear that."""
        ending = to_json(Ending(verdict, stop_reason=reason))
        self._requests.put(lambda store: store.compare_set(_STOP_KEY, "", ending))
        if not self.is_store_lost:
            self._thread.join(2 * _FAREWELL_TIMEOUT if self._has_store else _FAREWELL_TIMEOUT)

    def close(self) -> None:
        """Ends the thread, after the requests that have been made."""
        self._requests.put(None)
        self._thread.join(_JOIN_TIMEOUT)


def _finished_key(prefix: str, index: int) -> str:
    return f"{prefix}/finished {index}"


def _do_nothing(store: Any) -> None:
    """The request of a turn in which the thread only reads."""


def _ending_of(store: Any, prefix: str) -> Ending:
    if store.check([f"{prefix}/verdict"]):
        return Ending(from_json(store.get(f"{prefix}/verdict"), Verdict))
    if store.check([replaced_key(prefix)]):
        return Ending(replaced=int(store.get(replaced_key(prefix))))
    return Ending()
