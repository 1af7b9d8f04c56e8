"""Ranks that are forked ahead of time, and wait to be told what to run.

Forking and adopting a process that holds torch takes tens of milliseconds, and the ranks of a host are
started one after another. With spares, a restart pays for none of that.
"""

from __future__ import annotations

import signal
import socket
import threading
import time
from typing import NamedTuple

from hangless.system.forks._adopted import AdoptedProcess
from hangless.system.forks._forks import ForkServer

# Seconds that a server which is ready may take to fork.
_FORK_TIMEOUT = 10.0
# Seconds from a restart until its spares are replaced, so that the forks do not slow it down.
_REFILL_DELAY = 1.0


class Spare(NamedTuple):
    """A child of the launcher that waits for a `Start`. It exits if its connection is closed first."""

    process: AdoptedProcess
    connection: socket.socket

    def discard(self) -> None:
        self.connection.close()
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()


class Spares:
    """A stock of spares, which one thread fills and another takes from."""

    def __init__(self) -> None:
        self._changed = threading.Condition()  # Guards all below.
        self._stock: list[Spare] = []
        self._refill_at = 0.0
        self._is_closed = False

    def keep_filled(self, server: ForkServer, count: int) -> None:
        """Keeps `count` spares until `close` is called or the server fails, and then ends those left."""
        try:
            while self._await_need(count):
                spare = Spare(*server.adopt(_FORK_TIMEOUT))
                with self._changed:
                    self._stock.append(spare)
                    self._changed.notify_all()
        finally:
            with self._changed:
                left, self._stock = self._stock, []
            for spare in left:
                spare.discard()

    def take(self) -> Spare | None:
        """A spare, or None if there will be no more. If the stock is empty, this waits for a fork."""
        with self._changed:
            if not self._stock:
                self._refill_at = 0.0
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._stock or self._is_closed, 2 * _FORK_TIMEOUT)
            if self._is_closed or not self._stock:
                return None
            self._refill_at = time.monotonic() + _REFILL_DELAY
            self._changed.notify_all()
            return self._stock.pop()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _await_need(self, count: int) -> bool:
        """Waits until it is time for another spare. Returns False if the stock is closed first."""
        with self._changed:
            while not self._is_closed:
                delay = self._refill_at - time.monotonic()
                if len(self._stock) >= count:
                    self._changed.wait()
                elif delay > 0:
                    self._changed.wait(delay)
                else:
                    return True
            return False
