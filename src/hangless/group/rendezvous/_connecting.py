"""Connects a group's ranks on different hosts through Gloo, on a thread that can be left behind."""

from __future__ import annotations

import contextlib

from hangless.engines._tracked import error_summary
from hangless.engines.multihost import _gloo
from hangless.engines.multihost._transport import Transport, TransportError
from hangless.group.rendezvous._store import RendezvousStore, Sleep
from hangless.system._background import BackgroundTask

NO_STORE = "ranks on several hosts need the store to create a group, and it failed"
# Between two checks of whether the group was stopped meanwhile.
_CHECK_INTERVAL = 0.02


class Connecting:
    """The connecting of one group's transport. Gloo and the store may both block in it for good."""

    def __init__(self, transport: Transport, store: RendezvousStore, key: str, address: str) -> None:
        self._transport = transport
        self._store = store
        self._key = key
        self._address = address
        self._has_addresses = False

    @property
    def failed_step(self) -> str:
        """What to tell the user if it has failed."""
        return "Gloo could not connect the ranks" if self._has_addresses else NO_STORE

    def start(self) -> BackgroundTask[bool]:
        return BackgroundTask(self._connect)

    def _connect(self, sleep: Sleep) -> bool:
        def share(address: bytes) -> list[bytes]:
            addresses = self._store.share(
                f"Gloo of {self._key}", address, len(self._transport.members), sleep
            )
            self._has_addresses = True
            return addresses

        _gloo.connect(self._transport, self._address, share)
        self._transport.barrier()  # A rank that left now would break the connecting of the others.
        return True

    def finish_within_a_call(self) -> None:
        """Connects and waits for it, for a group that put this off until its first CPU collective."""
        with contextlib.closing(self.start()) as task:
            while not task.result:
                if task.error:
                    raise TransportError(f"{self.failed_step}: {error_summary(task.error)}")
                self._transport.check_open()
                task.pause(_CHECK_INTERVAL)
