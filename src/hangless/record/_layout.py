"""The ledger's binary format, as docs/reference/formats.md describes it and csrc/ledger.h writes it.

A ledger is a header, then a ring of fixed-size records with one call each, then the trace and the notes.
"""

from __future__ import annotations

import struct
from typing import Literal, NamedTuple

from hangless.record._snapshot import Kind

MAGIC = b"HANGLESS"
VERSION = 2

HEADER_BYTES = 4096

# Offsets of the header's words that Python writes. The native module writes those from 64 to 80.
HEARTBEAT = 16  # When the watchdog last ran, in nanoseconds on the monotonic clock.
NOTES = 24  # Where the notes are: a `NotesPlace`.
PHASE = 32  # One of the phases below.
DUMP_SIGNAL = 40  # The signal that makes the rank dump its stacks.
WATCHDOG_THREAD = 48  # The kernel's id of the watchdog thread.
NOTES_LOST = 56  # 1 once a note could not be written.
CHANGED_AT = 64  # Python only reads this and the next. See `Header`.
STALLED_AT = 72
WAITED_ELSEWHERE_AT = 88  # When this process was last seen to have been blocked for a while in another job.
SAMPLED_AT = 96  # See `RankSnapshot.sampled_at`.

# The phases of a rank.
RUNNING = 0
CLOSING = 1
CLOSED_CLEANLY = 2
CLOSED = 3  # Closed after a verdict, so the ledger is worth keeping.

RECORD_BYTES = 128
RECORD = struct.Struct("<6Q2I4Biq5Qi2H3B5x")
CHECKED_WORDS = struct.Struct("<10Q")
"""A record's first nine words, which never change, and their checksum: their sum plus `CHECK_SEED`."""
CHECK_SEED = 0x68616E676C657373

# Offsets in a record of the fields by which a reader picks records without unpacking them.
GROUP_OFFSET = 48
SITE_OFFSET = 52
STATE_OFFSET = 120
HOLDS_OFFSET = 121  # While this count is not zero, the record is not overwritten.
FLAGS_OFFSET = 122

# The states of a record. It is 0 while the record is unused or being written.
PENDING = 1
DONE = 2
FAILED = 3

# The flags of a record. `Operation` explains the fields that they become.
MISMATCH = 1
SITES_DIFFER = 2
HAS_FUTURE = 4
POLLED = 8
ON_STREAM = 16
STARTED = 32  # Its stream has reached it.
DTYPES_DIFFER = 64
LINE_ON_REQUEST = 128
NO_PEER = -1

NOTE_PREFIX = struct.Struct("<II")  # Length and CRC-32. The trace has it too.
TRACE_BYTES = 32 * 1024
# The space for notes has two halves. They begin with the first size, and double up to the second.
MIN_HALF_BYTES = 256 * 1024
MAX_HALF_BYTES = 16 * 1024 * 1024

# A record stores an index into each of these, so they may only grow at the end.
KINDS = tuple(Kind)
(
    CREATE, BARRIER, BROADCAST, ALL_REDUCE, REDUCE, ALL_GATHER, GATHER, SCATTER, REDUCE_SCATTER, ALL_TO_ALL,
    SPARSE_ALL_REDUCE, SPLIT, SEND, RECV,
) = range(len(KINDS))  # fmt: skip
DTYPES = (
    *("", "bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
)
REDUCE_OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")


class UnreadableError(ValueError):
    """A file is not a ledger, report or event that this release can read."""


def ring_end(capacity: int) -> int:
    """The offset in the file at which a ring of this many records ends."""
    return HEADER_BYTES + capacity * RECORD_BYTES


def file_bytes(capacity: int, half_bytes: int) -> int:
    """The size of a ledger whose space for notes has two halves of this size."""
    return ring_end(capacity) + TRACE_BYTES + 2 * half_bytes


def column(ring: bytes, offset: int, code: Literal["B", "I", "Q"] = "B") -> memoryview:
    """The field at this offset of every record. `code` is its type, as in `struct`."""
    size = struct.calcsize(code)
    return memoryview(ring).cast(code)[offset // size :: RECORD_BYTES // size]


class NotesPlace(NamedTuple):
    """Where a ledger's notes are. It is stored as one word, so that a reader never sees half of a change."""

    generation: int
    """It goes up with each compaction. An even one is in the first half, and an odd one in the second."""
    half_bytes: int
    """A power of two."""
    length: int

    @classmethod
    def from_word(cls, word: int) -> NotesPlace:
        return cls(word >> 32, 1 << (word >> 26 & 0x3F), word & 0x3FFFFFF)

    @property
    def word(self) -> int:
        """The length is in the lowest bits, so adding to the word adds to the length."""
        return self.generation << 32 | (self.half_bytes.bit_length() - 1) << 26 | self.length

    def start(self, capacity: int) -> int:
        """The offset in the file of the first note."""
        return file_bytes(capacity, 0) + self.generation % 2 * self.half_bytes

    def following(self, half_bytes: int, length: int) -> NotesPlace:
        """The place for the next generation, which does not overlap this one."""
        generation = self.generation + 1
        if half_bytes > self.half_bytes:
            generation |= 1  # The new first half covers both of the old halves.
        return NotesPlace(generation % 2**32, half_bytes, length)
