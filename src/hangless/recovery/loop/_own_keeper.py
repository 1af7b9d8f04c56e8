"""The keeper inside a rank, for a job that has a `snapshot_dir` but does not run under `hangless run`.

Its memory ends with the rank, so it serves only to write snapshots to disk without holding up the loop.
"""

from __future__ import annotations

import atexit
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
from hangless.system import _sigterm_delay as sigterm_delay
from hangless.telemetry._publisher import own_publisher


def _warn(text: str) -> None:
    logging.getLogger("hangless").warning(f"hangless: {text}")


def _ranks_on_host() -> int:
    """As torchrun says, or else as `srun` does, which lists the tasks of this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_GTIDS", "").count(",") + 1)


class OwnKeeper:
    """Writes the newest snapshot when the loop is left, and on SIGTERM."""

    def __init__(self, rank: int, world_size: int) -> None:
        store = default_store() if dist.is_initialized() else None
        on_host = _ranks_on_host()
        site = Site(Hosts(store, rank, world_size), Share((rank,), world_size), keepers_on_host=on_host)
        self._storage = Storage(_warn, own_publisher(_warn).record_warning)
        self._keeper = Keeper(site, self._storage, _warn if rank == 0 else lambda _: None)
        self.secret = self._keeper.secret
        self._pid = os.getpid()
        self._is_saving = False
        self._has_put_off_signal = False
        self._is_closed = False
        self._previous: Any = None
        # If a variable holds the loop's iterator, that is closed only when no thread can run any more.
        atexit.register(self.close, False)
        # Python lets no other thread set a handler, and gives None for one that it did not set itself.
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN):
            self._previous = signal.signal(signal.SIGTERM, self._on_sigterm)
            if not callable(self._previous):
                sigterm_delay.note_ending_handler(self._on_sigterm)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        """Saves, and then does what the program would have done without it."""
        if os.getpid() == self._pid:  # A DataLoader's worker has inherited this handler.
            if self._is_saving:
                self._has_put_off_signal = True
                return
            self._save(is_in_signal_handler=True)
        if callable(self._previous):
            self._previous(number, frame)
        else:
            sigterm_delay.end_process()

    def _save(self, *, is_in_signal_handler: bool) -> None:
        self._is_saving = True
        try:
            self._keeper.close()
            self._storage.disk.write_last(self._keeper.site.share, is_in_signal_handler=is_in_signal_handler)
        finally:
            self._is_saving = False

    def close(self, awaits_last_round: bool) -> None:
        """Writes the newest snapshot, and frees the memory. Only the first call does anything."""
        if self._is_closed or os.getpid() != self._pid:
            return
        self._is_closed = True
        atexit.unregister(self.close)
        if awaits_last_round:  # The other ranks may need this one's answer before they can take their last.
            self._keeper.has_finished.wait(ROUND_TIMEOUT)
        self._save(is_in_signal_handler=False)
        self._storage.slots.drop_all_but(())
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, self._previous)
            sigterm_delay.renew()
        sigterm_delay.note_ending_handler(None)
        if self._has_put_off_signal and is_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            sigterm_delay.end_process()
        elif self._has_put_off_signal:
            signal.raise_signal(signal.SIGTERM)
