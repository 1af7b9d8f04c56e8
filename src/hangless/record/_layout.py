"""The ledger's binary format, as docs/reference/formats.md describes it and csrc/ledger.h writes it.

A ledger is a header, then a ring of fixed-size records with one call each, then the notes.
"""

from __future__ import annotations

import struct

from hangless.record._snapshot import Kind

MAGIC = b"HANGLESS"
VERSION = 1

HEADER_BYTES = 4096
HEADER = struct.Struct("<8sII9Q")

# Offsets of the header's words that Python writes. The native module writes those after them.
HEARTBEAT = 16  # When the watchdog last ran, in nanoseconds on the monotonic clock.
NOTES_END = 24  # The offset in the file up to which there are notes.
PHASE = 32  # One of the phases below.
DUMP_SIGNAL = 40  # The signal that makes the rank dump its stacks.
WATCHDOG_THREAD = 48  # The kernel's id of the watchdog thread.
NOTES_LOST = 56  # 1 once a note could not be written.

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
NO_PEER = -1

NOTE_PREFIX = struct.Struct("<II")  # Length and CRC-32.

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
    """A file is not a ledger or report that this release can read."""
