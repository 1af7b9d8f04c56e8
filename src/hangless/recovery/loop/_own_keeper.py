"""The keeper inside a rank, for a job that has a `snapshot_dir` but does not run under `hangless run`.

Its memory ends with the rank, so it serves only to write snapshots to disk without holding up the loop.
"""

from __future__ import annotations

import logging
import os
import signal
import threading
from types import FrameType
from typing import Any

import torch.distributed as dist

from hangless.compat._world import default_store
from hangless.recovery.keeper._disk import Share
from hangless.recovery.keeper._hosts import Hosts
from hangless.recovery.keeper._keeper import Keeper, Storage
from hangless.recovery.keeper._meeting import Site
from hangless.recovery.loop._snapshots import ROUND_TIMEOUT


def _warn(text: str) -> None:
    logging.getLogger("hangless").warning(f"hangless: {text}")


class OwnKeeper:
    """Writes the newest snapshot when the loop is left, and on SIGTERM."""

    def __init__(self, rank: int, world_size: int) -> None:
        store = default_store() if dist.is_initialized() else None
        on_host = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        site = Site(Hosts(store, rank, world_size), Share((rank,), world_size), keepers_on_host=on_host)
        self._storage = Storage(_warn)
        self._keeper = Keeper(site, self._storage, _warn if rank == 0 else lambda _: None)
        self.secret = self._keeper.secret
        self._pid = os.getpid()
        self._is_saving = False
        self._has_put_off_signal = False
        self._previous: Any = None
        # Python lets no other thread set a handler, and gives None for one that it did not set itself.
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN):
            self._previous = signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        """Saves, and then does what the program would have done without it."""
        if os.getpid() == self._pid:  # A DataLoader's worker has inherited this handler.
            if self._is_saving:
                self._has_put_off_signal = True
                return
            self._save()
        if callable(self._previous):
            self._previous(number, frame)
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _save(self) -> None:
        self._is_saving = True
        try:
            self._keeper.close()
            self._storage.save_newest(tells_of_part=False)
            self._storage.disk.await_write()
        finally:
            self._is_saving = False

    def close(self, awaits_last_round: bool) -> None:
        """Writes the newest snapshot, and frees the memory."""
        if awaits_last_round:  # The other ranks may need this one's answer before they can take their last.
            self._keeper.has_finished.wait(ROUND_TIMEOUT)
        self._save()
        self._storage.slots.drop_all_but(())
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, self._previous)
        if self._has_put_off_signal:
            signal.raise_signal(signal.SIGTERM)
