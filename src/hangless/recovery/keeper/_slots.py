"""The memory that holds the snapshots: two memory files for each rank, and what each of them holds."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection
from dataclasses import dataclass

from msgspec import Struct

from hangless import _native

CHUNK_SIZE = 4 * 2**20
"""The most bytes that one `Slots.read` returns."""


class SnapshotId(Struct, frozen=True, order=True, array_like=True):
    """Names a snapshot of all ranks. Of two, the newer is the greater."""

    step: int
    is_over: bool
    """It was taken when the loop was left by `break`."""
    lineage: str
    """The same for all snapshots of one training, across restarts and runs."""
    attempt: str
    """Ranks may compute other bits in another attempt, so the parts of two attempts must not be mixed."""


class GoneError(Exception):
    """The snapshot is not held here, or no longer."""


@dataclass
class _Slot:
    fd: int
    snapshot: SnapshotId | None = None
    size: int = 0


class Slots:
    """The slots of this host's ranks, and of those that it mirrors. Any thread may call it."""

    def __init__(self) -> None:
        self._pairs: dict[int, list[_Slot]] = {}
        self._lock = threading.Lock()

    def _pair(self, rank: int) -> list[_Slot]:
        if rank not in self._pairs:
            self._pairs[rank] = [_Slot(_native.memfd(f"hangless-snapshot-{rank}")) for _ in range(2)]
        return self._pairs[rank]

    def descriptors(self, rank: int) -> list[int]:
        with self._lock:
            return [slot.fd for slot in self._pair(rank)]

    def vacate(self, rank: int, keep: SnapshotId | None) -> int:
        """Marks the rank's slots as empty, apart from the one that holds `keep`. Returns an empty one."""
        with self._lock:
            pair = self._pair(rank)
            for slot in pair:
                if slot.snapshot != keep:
                    slot.snapshot = None
            return 0 if pair[0].snapshot is None else 1

    def mark(self, rank: int, index: int, snapshot: SnapshotId, size: int) -> None:
        """Notes that a slot has been filled."""
        with self._lock:
            slot = self._pair(rank)[index]
            slot.snapshot = snapshot
            slot.size = size

    def held(self) -> dict[SnapshotId, set[int]]:
        """Each snapshot of which anything is here, with the ranks whose parts are."""
        held: dict[SnapshotId, set[int]] = {}
        with self._lock:
            for rank, pair in self._pairs.items():
                for slot in pair:
                    if slot.snapshot:
                        held.setdefault(slot.snapshot, set()).add(rank)
        return held

    def find(self, rank: int, snapshot: SnapshotId) -> tuple[int, int]:
        """The slot that holds the rank's part of the snapshot, and that part's size. Raises GoneError."""
        with self._lock:
            return self._find(rank, snapshot)

    def _find(self, rank: int, snapshot: SnapshotId) -> tuple[int, int]:
        for index, slot in enumerate(self._pairs.get(rank, ())):
            if slot.snapshot == snapshot:
                return index, slot.size
        raise GoneError

    def read(self, rank: int, snapshot: SnapshotId, offset: int) -> bytes:
        """One chunk of the rank's part, or nothing at its end. Raises GoneError."""
        with self._lock:  # So that the slot cannot be vacated, and then written to, during the read.
            index, size = self._find(rank, snapshot)
            return os.pread(self._pairs[rank][index].fd, max(0, min(CHUNK_SIZE, size - offset)), offset)

    def write(self, rank: int, index: int, offset: int, data: bytes | memoryview) -> None:
        """Writes to a slot that has been vacated."""
        with self._lock:
            if os.pwrite(self._pairs[rank][index].fd, data, offset) != len(data):
                raise OSError("there is no memory left")

    def allocated(self) -> int:
        """The bytes of memory that the slots take."""
        with self._lock:
            return sum(os.fstat(slot.fd).st_blocks * 512 for pair in self._pairs.values() for slot in pair)

    def drop_all_but(self, ranks: Collection[int]) -> None:
        """Frees the slots of all other ranks."""
        with self._lock:
            for rank in self._pairs.keys() - set(ranks):
                for slot in self._pairs.pop(rank):
                    os.close(slot.fd)
