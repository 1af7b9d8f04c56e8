"""A corner of the job's store, where ranks on different hosts find each other.

Each rank makes a few requests, and looks again for as long as it waits. None asks for another's key.
"""

from __future__ import annotations

import functools
import secrets
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from msgspec import msgpack

from hangless.compat._world import Store

Sleep: TypeAlias = Callable[[float], None]

_LENGTH = struct.Struct("<I")
_MIN_CHECK_INTERVAL, _MAX_CHECK_INTERVAL = 0.001, 0.05
# Beyond this many ranks, each looks less often, so that the store's load stays the same.
_MAX_RANKS_AT_FULL_RATE = 256
_OVER = "over"
_MIN_PROGRESS_INTERVAL, _MAX_PROGRESS_INTERVAL = 0.2, 1.0


def _entries(log: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(log):
        (length,) = _LENGTH.unpack_from(log, at)
        at += _LENGTH.size + length
        yield log[at - length : at]


class SupersededError(Exception):
    """This rank has joined a run that it had missed, and the others have begun the next."""


class RendezvousStore:
    may_be_stale = False
    """Until this rank has formed a group on it."""

    def __init__(self, connect: Callable[[], Store], prefix: str, size: int) -> None:
        """`connect` gives the store, and may block."""
        self.store, self.prefix, self._slowdown = (
            functools.cache(connect),
            prefix,
            max(1.0, size / _MAX_RANKS_AT_FULL_RATE),
        )

    @classmethod
    def of_run(cls, store: Store, rank: int, size: int) -> RendezvousStore:
        """For one run of the default group. A store can outlive many, and hosts count restarts differently.

        A rank joins the latest run, or begins the next if it has been in that one.
        """
        runs = f"hangless/{size}"
        run = store.add(f"{runs}/latest", 0)
        while store.add(f"{runs}/{run}/rank {rank}", 1) > 1:
            if store.add(f"{runs}/{run}/{_OVER}", 1) == 1:
                store.add(f"{runs}/latest", 1)
            run += 1
        rendezvous_store = cls(lambda: store, f"{runs}/{run}", size)
        rendezvous_store.may_be_stale = True
        return rendezvous_store

    def first(self, key: str, proposal: str) -> str:
        return bytes(self.store().compare_set(f"{self.prefix}/{key}", "", proposal)).decode()

    def secret(self, key: str) -> str:
        return self.first(key, secrets.token_hex(16))

    def count(self, key: str) -> int:
        """Counts this rank, and returns its place from 1."""
        return self.store().add(f"{self.prefix}/{key}", 1)

    def post(self, key: str, value: bytes) -> None:
        self.store().set(f"{self.prefix}/{key}", value)  # type: ignore[arg-type]

    def read(self, key: str, sleep: Sleep) -> bytes:
        """Waits for the key. A wait in the store would hold up the program's own requests."""
        store, interval = self.store(), _MIN_CHECK_INTERVAL
        while not store.check([f"{self.prefix}/{key}"]):
            sleep(interval * self._slowdown)
            if (
                self.may_be_stale
                and interval == _MAX_CHECK_INTERVAL
                and store.check([f"{self.prefix}/{_OVER}"])
            ):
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
        """The entries of `size` ranks. The last to come puts them together for all."""
        store: Store = self.store()
        log = f"{self.prefix}/{key}: entries"
        store.append(log, _LENGTH.pack(len(entry)) + entry)  # type: ignore[attr-defined]

        def entries() -> list[bytes]:
            return condense(list(_entries(bytes(store.get(log)))))

        if self.count(f"{key}: count") == size:
            self.post(key, zlib.compress(msgpack.encode(all_entries := entries()), 1))
            return all_entries
        began, interval = time.monotonic(), _MIN_PROGRESS_INTERVAL

        def sleep_and_report(seconds: float) -> None:
            nonlocal began, interval
            sleep(seconds)
            if on_progress and time.monotonic() > began + interval * self._slowdown:
                on_progress(entries())
                began, interval = time.monotonic(), min(1.5 * interval, _MAX_PROGRESS_INTERVAL)

        return msgpack.decode(zlib.decompress(self.read(key, sleep_and_report)), type=list[bytes])
