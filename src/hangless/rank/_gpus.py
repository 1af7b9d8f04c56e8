"""Keeps a rank's ledger up to date on the GPUs that its process uses, and on their faults.

A process that aborts in native code notes nothing more. So its GPUs are noted while it is healthy.
"""

from __future__ import annotations

import contextlib
import time

from msgspec.structs import replace

from hangless.compat import _devices
from hangless.record import _notes as notes
from hangless.record._frames import sanitize
from hangless.record._snapshot import Gpu, GpuFault
from hangless.record._writer import LedgerWriter

# The pause between two looks at the devices starts at this, and doubles. Programs choose theirs early.
_FIRST_LOOK_INTERVAL = 0.1
# Only faults that are not sticky can add up, one for each group that could not connect.
_MAX_FAULTS = 8


class Gpus:
    """One job's account of this process's GPUs."""

    def __init__(self, ledger: LedgerWriter) -> None:
        self.known: tuple[Gpu, ...] = ()
        """Those that are in the ledger."""
        self.faults: tuple[GpuFault, ...] = ()
        """Those that are in the ledger."""
        self._ledger = ledger
        self._reported: list[GpuFault] = []
        """The faults that are yet to be noted. Threads append to it without a lock."""
        self._look_at = 0.0
        self._look_interval = _FIRST_LOOK_INTERVAL

    def report(self, fault: GpuFault) -> None:
        """Notes a fault. It waits for no lock and calls no CUDA, so any thread may call it at any time."""
        self._reported.append(fault)
        self._look_at = 0.0
        # Now if possible, since the program may answer the error with `os._exit`. Else `update` does it.
        lock = self._ledger.lock
        if lock.acquire(blocking=False):
            try:
                self._note_faults()
            finally:
                lock.release()

    def update(self, *, look_now: bool = False) -> None:
        """Notes what is new. The watchdog calls this in each round, and a rank as it leaves."""
        if self._reported:
            with self._ledger.lock:
                self._note_faults()
        if (look_now or time.monotonic() >= self._look_at) and _devices.has_started():
            with contextlib.suppress(Exception):  # It only costs a verdict the GPU's name.
                self._note_gpus(_devices.with_context())

    def _note_faults(self) -> None:
        """The caller holds the job lock."""
        while self._reported:
            self.faults = _with_fault(self.faults, self._reported.pop(0))
            self._ledger.note(notes.GpuFailed(self.faults))

    def _note_gpus(self, indexes: list[int]) -> None:
        if indexes:
            self._look_at = time.monotonic() + self._look_interval
            self._look_interval *= 2
        new = set(indexes).difference(gpu.index for gpu in self.known)
        if found := {Gpu(index, *map(sanitize, _devices.identity_of(index))) for index in new}:
            with self._ledger.lock:
                self.known = tuple(sorted(found.union(self.known), key=lambda gpu: gpu.index))
                self._ledger.note(notes.UsesGpus(self.known))


def _with_fault(faults: tuple[GpuFault, ...], new: GpuFault) -> tuple[GpuFault, ...]:
    """A sticky fault stays the last, since all later errors only repeat it. It takes over their groups."""
    if faults and faults[-1].is_sticky:
        *earlier, last = faults
        return (*earlier, replace(last, groups=tuple(dict.fromkeys(last.groups + new.groups))))
    return (*faults, new)[-_MAX_FAULTS:]
