"""Writes a rank's own ledger: the file, its header and its notes. The native module writes the ring.

The space for notes has two halves. Notes are appended in one. When that is full, those that are still needed
are written to the other, and one word of the header switches readers over. So the file's size depends on what
the rank has open, and not on how long it has run.

That word is all the state there is, and the native module changes it only if it is as last read. So a signal
handler or a finalizer may write a note in the middle of another, and an exception may interrupt any step.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import compress

from msgspec.structs import replace

from hangless import _native
from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record._compaction import HISTORIES, Referenced, compacted
from hangless.record._frames import sanitize
from hangless.record._header import new_header
from hangless.record._layout import NotesPlace
from hangless.record._snapshot import Stacks
from hangless.system._limits import naming_limits

_log = logging.getLogger("hangless")
# Beyond `buffer_size`, for records that must stay: pending calls, and two for each open group.
_EXTRA_RECORDS = 1024
_BYTES_FOR_GRACES = 48 * 1024
"""No other note may use the last of a half. A grace that went unnoted would get a healthy rank blamed."""
# A compaction that found no room is not tried again before this, unless for a grace.
_RETRY_DELAY = 1.0


class LedgerWriter:
    """The ledger of this rank. Other processes read the file at any time, without a lock.

    A note that cannot be written raises nothing, and every method does nothing once the ledger is closed.
    """

    def __init__(self, fd: int, identity: notes.Identity) -> None:
        """Takes over an empty file. Raises OSError, leaving `fd` open, if there is no room for it."""
        capacity = self._capacity = identity.buffer_size + _EXTRA_RECORDS
        size = layout.file_bytes(capacity, layout.MIN_HALF_BYTES)
        mapped = layout.file_bytes(capacity, layout.MAX_HALF_BYTES)
        with naming_limits("the ledger", size):
            # Reserved now, because a write through the mapping to a full disk would fail.
            os.posix_fallocate(fd, 0, size)
        fcntl.flock(fd, fcntl.LOCK_SH)  # Tells other jobs that the folder is in use.
        with naming_limits("the ledger", mapped):
            # The mapping reaches beyond the file, so that it need not move when the file grows.
            native = _native.Ledger(fd, capacity, mapped - layout.ring_end(capacity))
        native.store(layout.NOTES, NotesPlace(0, layout.MIN_HALF_BYTES, 0).word)
        native.write(0, new_header(capacity))
        self.native: _native.Ledger | None = native
        self.fd = fd
        self.identity = identity
        self.lost_notes = False
        """Whether some note has found no room."""
        self.on_sites_dropped: Callable[[Collection[int]], None] = lambda numbers: None
        """Called with the numbers of the call sites that a compaction drops. No new record may use them."""
        self.lock = threading.RLock()
        """Guards the descriptor and the notes, and also the job and its groups.

        It is one reentrant lock, because a signal handler could take two locks in either order.
        """
        self._retry_at = 0.0
        self._has_given_up = False
        # A reader accepts the ledger once the identity is there, so it never finds one without a heartbeat.
        self.beat()
        libraries = tuple(map(sanitize, identity.libraries))
        self.note(replace(identity, host=sanitize(identity.host), libraries=libraries))

    def store(self, offset: int, value: int) -> None:
        """Sets one word of the header, atomically. It takes no lock, so a heartbeat never waits."""
        # Read once: another thread may close the ledger, and this reference keeps the mapping alive.
        if native := self.native:
            native.store(offset, value)

    def beat(self) -> None:
        """Records a heartbeat, which tells the monitor that this process can still run Python."""
        self.store(layout.HEARTBEAT, time.monotonic_ns())
        native = self.native
        if native and _is_lost(native) and not self._has_given_up:
            self._give_up_file()

    def _give_up_file(self) -> None:
        """Empties a file that no longer gets what is written, so that no reader takes it for current."""
        if not self.lock.acquire(blocking=False):  # A heartbeat never waits. The next one tries again.
            return
        try:
            self._has_given_up = True
            self.lost_notes = True
            with contextlib.suppress(OSError):
                os.ftruncate(self.fd, 0)
        finally:
            self.lock.release()
        _log.warning(
            "hangless: this rank's ledger is lost: its file was cut short, or its disk has failed or is "
            "full. The job goes on, but a verdict may not name its cause. Check that disk."
        )

    def stalled_at(self) -> int:
        """When a call that has been blocked for a while was last seen, in nanoseconds; 0 if never."""
        native = self.native
        return native.load(layout.STALLED_AT) if native else 0

    def touch(self) -> None:
        """Records that calls have been made or have finished, which have no record yet."""
        if native := self.native:
            native.touch()

    def changed_at(self) -> int:
        """When a call was last issued, waited for or finished, in nanoseconds; 0 if never."""
        native = self.native
        return native.load(layout.CHANGED_AT) if native else 0

    def trace(self, stacks: Stacks) -> bool:
        """Replaces the rank's trace. Returns False, and keeps the old one, if these stacks are too large."""
        data = notes.encode(stacks)
        if len(data) > layout.TRACE_BYTES:
            return False
        if native := self.native:
            native.write(layout.ring_end(self._capacity), data)
        return True

    def note(self, note: notes.Note) -> None:
        """Appends a note."""
        data = notes.encode(note)
        is_grace = isinstance(note, notes.Graced)
        needed = len(data) if is_grace else len(data) + _BYTES_FOR_GRACES
        with self.lock:
            while (native := self.native) and not _is_lost(native):
                word = native.load(layout.NOTES)
                place = NotesPlace.from_word(word)
                if place.length + needed <= place.half_bytes:
                    end = place.start(self._capacity) + place.length
                    if native.write_notes(end, data, word, word + len(data)):
                        return
                elif not (is_grace or time.monotonic() > self._retry_at):
                    return
                elif not self._compact(native, place, needed):
                    self._on_note_lost(place)
                    return

    def _compact(self, native: _native.Ledger, place: NotesPlace, needed: int) -> bool:
        """Moves the notes that must stay to the other half. False if that would not free `needed` bytes."""
        written, _ = notes.decode_all(native.read(place.start(self._capacity), place.length))
        if not written:  # The file has just been lost.
            return False
        half_bytes = place.half_bytes
        for history in HISTORIES:
            kept = compacted(written, history, partial(self._referenced, native, history.is_whole))
            data = b"".join(map(notes.encode, kept))
            # As much must be free as is in use, or compactions would take most of the time.
            wanted = 2 * len(data) + needed
            half_bytes = self._grow(half_bytes, wanted)
            if half_bytes >= wanted:
                break
        if len(data) + needed > half_bytes:
            return False
        self.on_sites_dropped(_site_numbers(written) - _site_numbers(kept))
        following = place.following(half_bytes, len(data))
        # It does nothing if a signal handler has written a note meanwhile. The caller then starts over.
        native.write_notes(following.start(self._capacity), data, place.word, following.word)
        return True

    def _grow(self, half_bytes: int, wanted: int) -> int:
        """Doubles the halves until each has `wanted` bytes, as far as possible. Returns their size."""
        while half_bytes < min(wanted, layout.MAX_HALF_BYTES):
            try:
                os.posix_fallocate(self.fd, layout.file_bytes(self._capacity, half_bytes), 2 * half_bytes)
            except OSError:
                break
            half_bytes *= 2
        return half_bytes

    def _referenced(self, native: _native.Ledger, by_all: bool) -> Referenced:
        """The sites and ids in all records, or only in those that are held."""
        ring = native.read(layout.HEADER_BYTES, self._capacity * layout.RECORD_BYTES)
        chosen = layout.column(ring, layout.STATE_OFFSET if by_all else layout.HOLDS_OFFSET)
        sites = layout.column(ring, layout.SITE_OFFSET, "I")
        return Referenced(set(compress(sites, chosen)), set(compress(layout.column(ring, 0, "Q"), chosen)))

    def _on_note_lost(self, place: NotesPlace) -> None:
        self._retry_at = time.monotonic() + _RETRY_DELAY
        if not self.lost_notes:
            self.lost_notes = True
            self.store(layout.NOTES_LOST, 1)
            advice = "Destroy the groups that are no longer used"
            if place.half_bytes < layout.MAX_HALF_BYTES:
                advice += ", or give it room: check its disk and `ulimit -f`"
            _log.warning(
                f"hangless: this rank's ledger is full, so verdicts will have less detail. {advice}."
            )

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
        fd = self.fd
        self.fd = -1  # Before the close, so that no file which reuses the number is made to grow.
        self.native = None
        if fd >= 0:
            os.close(fd)


def _is_lost(native: _native.Ledger) -> bool:
    """Whether the file has failed. Then csrc/guard.c has replaced the mapping with zeros, the magic too."""
    return not native.load(0)


def _site_numbers(among: Sequence[notes.Note]) -> set[int]:
    return {note.index for note in among if isinstance(note, notes.NewSite)}
