"""A rank's own ledger: the file, its header and its notes. The native module writes the ring."""

from __future__ import annotations

import fcntl
import os
import threading
import time
import zlib

from msgspec import msgpack

from hangless import _native
from hangless.record import _layout as layout
from hangless.record._notes import Identity, Note

# Beyond `buffer_size`, for records that must stay: pending calls, and two for each open group.
_EXTRA_RECORDS = 1024
_RESERVED_NOTE_BYTES = 256 * 1024


class LedgerWriter:
    def __init__(self, fd: int, identity: Identity) -> None:
        """Takes over an empty file. Raises OSError, leaving `fd` open, if there is no room for it."""
        capacity = identity.buffer_size + _EXTRA_RECORDS
        self._notes_end = layout.HEADER_BYTES + capacity * layout.RECORD_BYTES
        # Reserved now, because a write through the mapping to a full disk would end the process.
        os.posix_fallocate(fd, 0, self._notes_end + _RESERVED_NOTE_BYTES)
        fcntl.flock(fd, fcntl.LOCK_SH)  # Tells other jobs that the folder is in use.
        os.pwrite(fd, layout.HEADER.pack(layout.MAGIC, layout.VERSION, capacity, *[0] * 9), 0)
        self.fd = fd
        self.identity = identity
        self.lost_notes = False
        self.native: _native.Ledger | None = _native.Ledger(fd, capacity)
        self.lock = threading.RLock()
        """Also guards the job and its groups. A signal handler could take two locks in either order."""
        self.beat()
        self.note(identity)

    def store(self, offset: int, value: int) -> None:
        if native := self.native:
            native.store(offset, value)

    def beat(self) -> None:
        self.store(layout.HEARTBEAT, time.monotonic_ns())

    def note(self, note: Note) -> None:
        body = msgpack.encode(note)
        data = layout.NOTE_PREFIX.pack(len(body), zlib.crc32(body)) + body
        with self.lock:
            if self.fd < 0:
                return
            # A signal handler may write a note in the middle of this, so the place is taken first.
            start = self._notes_end
            self._notes_end += len(data)
            try:
                self.lost_notes = self.lost_notes or os.pwrite(self.fd, data, start) < len(data)
            except OSError:
                self.lost_notes = True
            finally:
                if self.lost_notes:
                    self.store(layout.NOTES_LOST, 1)
                else:
                    self.store(layout.NOTES_END, self._notes_end)

    def close(self, phase: int) -> None:
        with self.lock:
            self.store(layout.PHASE, phase)
            self._release_file()

    def close_after_fork(self) -> None:
        self.lock = threading.RLock()
        self._release_file()

    def _release_file(self) -> None:
        fd, self.fd, self.native = self.fd, -1, None
        if fd >= 0:
            os.close(fd)
