"""Reads a ledger's header, whatever its version.

The versions differ in where their parts lie, and the header says where. So migrating the header is all that
it takes to read an older ledger.
"""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

from hangless.record import _layout as layout
from hangless.record._layout import UnreadableError
from hangless.record._versions import check_version

_START = struct.Struct("<8sII")  # The same in every version.
_WORDS_OF_VERSION_1 = struct.Struct("<9Q")
_WORDS_OF_VERSION_2 = struct.Struct("<11Q")


class Header(NamedTuple):
    """A ledger's header. Times are in nanoseconds; `_layout` explains the words that Python writes."""

    version: int
    capacity: int
    """The number of records in the ring."""
    trace_start: int | None
    """The offset in the file of the trace. None if this version has none."""
    generation: int
    """It goes up whenever the notes are compacted, and so move."""
    notes_start: int
    notes_end: int
    """With `notes_start`, the offsets in the file between which the notes lie."""
    heartbeat_at: int
    phase: int
    dump_signal: int
    watchdog_thread: int
    notes_lost: int
    changed_at: int
    stalled_at: int
    """When the engine last saw a call that had waited long enough to deserve the monitor's attention."""
    unrecorded: int
    waited_elsewhere_at: int = 0
    sampled_at: int = 0


def _from_version_1(capacity: int, data: bytes) -> Header:
    """There the notes follow the ring and are never compacted, and their word is the offset of their end."""
    heartbeat_at, notes_end, *others = _WORDS_OF_VERSION_1.unpack_from(data, _START.size)
    return Header(1, capacity, None, 0, layout.ring_end(capacity), notes_end, heartbeat_at, *others)


def _from_version_2(capacity: int, data: bytes) -> Header:
    heartbeat_at, word, *others = _WORDS_OF_VERSION_2.unpack_from(data, _START.size)
    place = layout.NotesPlace.from_word(word)
    start = place.start(capacity)
    trace_start = layout.ring_end(capacity)
    return Header(
        2, capacity, trace_start, place.generation, start, start + place.length, heartbeat_at, *others
    )


_BY_VERSION = {1: _from_version_1, 2: _from_version_2}


def read_header(fd: int) -> Header:
    """Raises UnreadableError unless the file is a ledger of this release or an earlier one."""
    data = os.pread(fd, _START.size + _WORDS_OF_VERSION_2.size, 0)
    if len(data) < _START.size or not data.startswith(layout.MAGIC):
        raise UnreadableError("not a hangless ledger")
    _, version, capacity = _START.unpack_from(data)
    check_version("ledger", version, layout.VERSION)
    try:
        return _BY_VERSION[version](capacity, data)
    except struct.error:
        raise UnreadableError("a ledger that is cut off in its header") from None


def new_header(capacity: int) -> bytes:
    """The start of an empty ledger. Its other words are 0."""
    return _START.pack(layout.MAGIC, layout.VERSION, capacity)
