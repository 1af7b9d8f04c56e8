"""Finds the hosts of a watched job while the program goes on. Torch forms its groups, and nothing waits."""

from __future__ import annotations

import time
from collections.abc import Callable

from hangless.compat._world import own_connection
from hangless.group.rendezvous._formation import Rendezvous
from hangless.group.rendezvous._store import RendezvousStore, Sleep
from hangless.system._background import BackgroundTask, CancelledError

# A rank that is not watched never comes. So after this long the store is asked ever more rarely.
_FULL_RATE_DURATION = 10.0
_MAX_CHECK_INTERVAL = 5.0
# The rank that serves the store keeps it this long after its own discovery. The others poll a moment longer,
# and torch prints a stack trace for each request that fails.
_STORE_LINGER = 0.15
_ONE_HOST = b"one"


class BackgroundDiscovery:
    """The discovery of one job's hosts on one rank. The directory passes what is found on to the monitor."""

    def __init__(self, rendezvous: Rendezvous, size: int, on_error: Callable[[Exception], None]) -> None:
        self._rendezvous: Rendezvous | None = rendezvous
        self._size = size
        self._on_error = on_error
        self._began_at = time.monotonic()
        self._ended_at: float | None = None
        self._task = BackgroundTask(lambda sleep: self._run(rendezvous, sleep))

    def _run(self, rendezvous: Rendezvous, sleep: Sleep) -> None:
        def sleep_longer_with_time(seconds: float) -> None:
            overtime = time.monotonic() - self._began_at - _FULL_RATE_DURATION
            sleep(max(seconds, min(overtime / 20, _MAX_CHECK_INTERVAL)))

        shared = rendezvous.store
        store = RendezvousStore(lambda: own_connection(shared.store()), shared.prefix, self._size)
        here = rendezvous.directory.here
        try:
            if store.count(f"watched ranks on {here}") == self._size:
                store.post("watched hosts", _ONE_HOST)
            elif store.first("first watched host", here) != here:
                store.post("watched hosts", b"several")
            if store.read("watched hosts", sleep_longer_with_time) != _ONE_HOST:
                rendezvous.directory.discover(store, "the watched job", self._size, sleep_longer_with_time)
        except CancelledError:
            raise
        except Exception as error:
            if self._rendezvous:
                self._on_error(error)
        self._ended_at = time.monotonic()

    def close(self) -> None:
        """Ends the discovery, and lets go of the store, whose server must end when the program expects."""
        rendezvous, self._rendezvous = self._rendezvous, None
        if rendezvous and rendezvous.store.is_served_by_rank_0 and self._size > 1:
            self._task.pause(0.0 if self._ended_at else _STORE_LINGER)
            time.sleep(max(0.0, (self._ended_at or 0.0) + _STORE_LINGER - time.monotonic()))
        self._task.close()
