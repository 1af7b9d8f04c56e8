"""Writes a rank's own ledger: the file, its header and its notes. The native module writes the ring."""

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
"""Disk space set aside at the start, so that a verdict can still be noted if the disk fills up."""


class LedgerWriter:
    """The ledger of this rank. Other processes read the file at any time, without a lock.

    A note that cannot be written raises nothing, and every method does nothing once the ledger is closed.
    """

    def __init__(self, fd: int, identity: Identity) -> None:
        """Takes over an empty file. Raises OSError, leaving `fd` open, if there is no room for it."""
        capacity = identity.buffer_size + _EXTRA_RECORDS
        self._notes_end = layout.HEADER_BYTES + capacity * layout.RECORD_BYTES
        # Reserved now, because a write through the mapping to a full disk would end the process.
        os.posix_fallocate(fd, 0, self._notes_end + _RESERVED_NOTE_BYTES)
        fcntl.flock(fd, fcntl.LOCK_SH)  # Tells other jobs that the folder is in use.
        empty_words = [0] * 9
        os.pwrite(fd, layout.HEADER.pack(layout.MAGIC, layout.VERSION, capacity, *empty_words), 0)
        self.fd = fd
        self.identity = identity
        self.lost_notes = False
        """Whether a note could not be written. None is tried after that: readers stop at the gap."""
        self.native: _native.Ledger | None = _native.Ledger(fd, capacity)
        self.lock = threading.RLock()
        """Guards the descriptor and the end of the notes, and also the job and its groups.

        It is one reentrant lock, because a signal handler could take two locks in either order.
        """
        # A reader accepts the ledger once the identity is there, so it never finds one without a heartbeat.
        self.beat()
        self.note(identity)

    def store(self, offset: int, value: int) -> None:
        """Sets one word of the header, atomically. It takes no lock, so a heartbeat never waits."""
        # Read once: another thread may close the ledger, and this reference keeps the mapping alive.
        if native := self.native:
            native.store(offset, value)

    def beat(self) -> None:
        """Records a heartbeat, which tells the monitor that this process can still run Python."""
        self.store(layout.HEARTBEAT, time.monotonic_ns())

    def note(self, note: Note) -> None:
        """Appends a note."""
        body = msgpack.encode(note)
        data = layout.NOTE_PREFIX.pack(len(body), zlib.crc32(body)) + body
        with self.lock:
            if self.fd < 0:
                return
            # A signal handler may write a note in the middle of this, so the place is taken first.
            start = self._notes_end
            self._notes_end += len(data)
            try:
                if not self.lost_notes and os.pwrite(self.fd, data, start) < len(data):
                    self.lost_notes = True
            except OSError:
                self.lost_notes = True
            finally:
                if self.lost_notes:
                    self.store(layout.NOTES_LOST, 1)
                else:
                    # Only after the bytes, since readers read up to here. A handler's note can move the end
                    # past one that is not yet written; its checksum then makes readers wait for it.
                    self.store(layout.NOTES_END, self._notes_end)

    def close(self, phase: int) -> None:
        """Records the last phase, and closes the file."""
        with self.lock:
            # First, so that whoever finds the file unlocked can tell a close from a death.
            self.store(layout.PHASE, phase)
            self._release_file()

    def close_after_fork(self) -> None:
        """In a forked child, closes the parent's ledger without writing to it."""
        # The old lock may be held by a thread that the child does not have.
        self.lock = threading.RLock()
        self._release_file()

    def _release_file(self) -> None:
        fd, self.fd = self.fd, -1  # Before the close, so that no note goes to a file that reuses the number.
        self.native = None
        if fd >= 0:
            os.close(fd)
