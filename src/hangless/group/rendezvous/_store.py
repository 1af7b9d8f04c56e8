"""Our part of the job's store, where ranks on different hosts find each other.

Each rank makes a few requests, and then polls one key for as long as it waits. No rank reads a key for
each other rank, so the load on the store grows only linearly with the job.
"""

from __future__ import annotations

import functools
import secrets
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TypeAlias, TypeVar

from msgspec import msgpack

from hangless.compat._world import Store
from hangless.group.rendezvous import _store_server
from hangless.system._threads import is_ours

_T = TypeVar("_T")
Sleep: TypeAlias = Callable[[float], None]

_LENGTH = struct.Struct("<I")
# A rank that waits for a key checks at growing intervals between these.
_MIN_CHECK_INTERVAL = 0.001
_MAX_CHECK_INTERVAL = 0.05
# Beyond this many ranks, each checks less often, so that the store's load stays the same.
_MAX_RANKS_AT_FULL_RATE = 256
# The key that marks a run after which another has begun.
_OVER = "over"
# Reading all entries so far costs the store more, so it happens at growing intervals between these.
_MIN_PROGRESS_INTERVAL = 0.2
_MAX_PROGRESS_INTERVAL = 1.0


def _entries(log: bytes) -> Iterator[bytes]:
    """The entries of a value that ranks have appended to, each after its length."""
    at = 0
    while at < len(log):
        (length,) = _LENGTH.unpack_from(log, at)
        at += _LENGTH.size + length
        yield log[at - length : at]


class SupersededError(Exception):
    """This rank has joined a run that it had missed, and the others have begun the next."""


class RendezvousStore:
    """The keys under one prefix of a torch store. If the store is lost, a method may block for good."""

    may_be_stale = False
    """Whether this could be an outdated run. It is not, once this rank has formed a group in it."""
    is_served_by_rank_0 = False
    _timeout: timedelta | None = None
    """For `first` and `count` on the program's threads. Ours can be left behind, and need none."""

    def __init__(self, connect: Callable[[], Store], prefix: str, size: int) -> None:
        """`connect` gives the store. It may block, and is called only when the store is first needed."""
        self.store = functools.cache(connect)
        self.prefix = prefix
        self._slowdown = max(1.0, size / _MAX_RANKS_AT_FULL_RATE)

    @classmethod
    def of_run(cls, store: Store, rank: int, size: int, timeout: timedelta = timedelta()) -> RendezvousStore:
        """The keys of one run of the default group.

        A store can outlive many runs, and hosts count restarts differently, so the ranks count runs here.
        A rank joins the latest run, or begins the next if it has been in that one.
        It raises `CollectiveError` if the store does not answer within `timeout`, unless that is zero.
        """
        runs = f"hangless/{size}"

        def join_run() -> int:
            run = store.add(f"{runs}/latest", 0)
            while store.add(f"{runs}/{run}/rank {rank}", 1) > 1:
                if store.add(f"{runs}/{run}/{_OVER}", 1) == 1:  # Only one rank moves the counter on.
                    store.add(f"{runs}/latest", 1)
                run += 1
            return run

        run = _store_server.ask(store, join_run, timeout)
        rendezvous_store = cls(lambda: store, f"{runs}/{run}", size)
        rendezvous_store.may_be_stale = True
        rendezvous_store.is_served_by_rank_0 = _store_server.is_served_by_rank_0(store)
        rendezvous_store._timeout = timeout
        return rendezvous_store

    def _ask(self, request: Callable[[Store], _T]) -> _T:
        store = self.store()
        if self._timeout is None or is_ours(threading.current_thread()):
            return request(store)
        return _store_server.ask(store, lambda: request(store), self._timeout)

    def first(self, key: str, proposal: str) -> str:
        """Proposes a value for the key. Returns the proposal that came first."""
        return bytes(
            self._ask(lambda store: store.compare_set(f"{self.prefix}/{key}", "", proposal))
        ).decode()

    def secret(self, key: str) -> str:
        """A random text that is the same for all ranks."""
        return self.first(key, secrets.token_hex(16))

    def count(self, key: str) -> int:
        """Counts this rank under the key, and returns its place, from 1."""
        return self._ask(lambda store: store.add(f"{self.prefix}/{key}", 1))

    def post(self, key: str, value: bytes) -> None:
        self.store().set(f"{self.prefix}/{key}", value)  # type: ignore[arg-type]

    def read(self, key: str, sleep: Sleep) -> bytes:
        """Waits for the key and returns its value.

        It polls, because a wait in the store would hold up the program's own requests.
        """
        store = self.store()
        interval = _MIN_CHECK_INTERVAL
        while not store.check([f"{self.prefix}/{key}"]):
            sleep(interval * self._slowdown)
            has_waited_long = interval == _MAX_CHECK_INTERVAL
            if self.may_be_stale and has_waited_long and store.check([f"{self.prefix}/{_OVER}"]):
                raise SupersededError
            interval = min(1.5 * interval, _MAX_CHECK_INTERVAL)
        return bytes(store.get(f"{self.prefix}/{key}"))

    def share(
        self,
        key: str,
        entry: bytes,
        size: int,
        sleep: Sleep,
        condense: Callable[[list[bytes]], list[bytes]] = list,
        on_progress: Callable[[list[bytes]], None] | None = None,
    ) -> list[bytes]:
        """Exchanges one entry among `size` ranks. The last to come puts the entries together for all.

        `condense` shortens the list before it is stored. While this rank waits, `on_progress` gets the
        entries so far now and then.
        """
        store: Store = self.store()
        log = f"{self.prefix}/{key}: entries"
        # Before the count, so that the rank which counts last finds all entries.
        store.append(log, _LENGTH.pack(len(entry)) + entry)  # type: ignore[attr-defined]

        def entries() -> list[bytes]:
            return condense(list(_entries(bytes(store.get(log)))))

        if self.count(f"{key}: count") == size:
            all_entries = entries()
            self.post(key, zlib.compress(msgpack.encode(all_entries), 1))
            return all_entries
        began = time.monotonic()
        interval = _MIN_PROGRESS_INTERVAL

        def sleep_and_report(seconds: float) -> None:
            nonlocal began, interval
            sleep(seconds)
            if on_progress and time.monotonic() > began + interval * self._slowdown:
                on_progress(entries())
                began = time.monotonic()
                interval = min(1.5 * interval, _MAX_PROGRESS_INTERVAL)

        return msgpack.decode(zlib.decompress(self.read(key, sleep_and_report)), type=list[bytes])
