"""Loads the snapshot that a loop goes on from, out of a slot or a file."""

from __future__ import annotations

import mmap
import os
import zlib
from pathlib import Path
from typing import Any

from hangless.record._layout import UnreadableError
from hangless.recovery._messages import Refused, Start, UnusableSnapshotError
from hangless.recovery.keeper._folder import refusal
from hangless.recovery.loop._connection import KeeperConnection
from hangless.recovery.state._objects import Objects


def restore(keeper: KeeperConnection, start: Start, objects: Objects, total: int) -> dict[str, Any]:
    """Restores the objects, and returns the state of the generators. Raises UnusableSnapshotError."""
    path = Path(os.fsdecode(start.path)) if start.path else None
    try:
        if start.step > total:
            raise UnusableSnapshotError(f"it is at step {start.step}, and this loop ends at {total}")
        return objects.restore(
            _checked_file(path, start) if path else _map(keeper.slots[start.slot], start.size)
        )
    except (UnusableSnapshotError, UnreadableError) as error:
        why = f"it is {error}" if isinstance(error, UnreadableError) else str(error)
        reason = (
            refusal(path.parent, why) if path else f"cannot go on from step {start.step}'s snapshot: {why}"
        )
        keeper.send(Refused(reason))
        raise UnusableSnapshotError(f"hangless: {reason}") from None


def _map(fd: int, size: int) -> mmap.mmap:
    """A private mapping: torch wants one that can be written to, and the snapshot must not change."""
    return mmap.mmap(fd, size, access=mmap.ACCESS_COPY)


def _checked_file(path: Path, start: Start) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size != start.size or not size:
                raise UnreadableError(f"damaged: {path.name} has {size} bytes, and should have {start.size}")
            memory = _map(file.fileno(), size)
    except OSError as error:
        raise UnusableSnapshotError(f"{path.name} cannot be read ({error.strerror})") from None
    if zlib.crc32(memory) != start.crc32:
        raise UnreadableError(f"damaged: {path.name} does not have the checksum that it was written with")
    return memory
