"""The ledger's binary format, as docs/formats.md describes it and csrc/ledger.h writes it."""

from __future__ import annotations

import struct

from hangless.record._snapshot import Kind

MAGIC = b"HANGLESS"
VERSION = 1

HEADER_BYTES = 4096
HEADER = struct.Struct("<8sII9Q")
# Offsets of the words that Python writes.
HEARTBEAT, NOTES_END, PHASE, DUMP_SIGNAL, WATCHDOG_THREAD, NOTES_LOST = range(16, 64, 8)
RUNNING, CLOSING, CLOSED_CLEANLY, CLOSED = range(4)

RECORD_BYTES = 128
RECORD = struct.Struct("<6Q2I4Biq5Qi2H3B5x")
CHECKED_WORDS = struct.Struct("<10Q")
CHECK_SEED = 0x68616E676C657373
GROUP_OFFSET, STATE_OFFSET, HOLDS_OFFSET, FLAGS_OFFSET = 48, 120, 121, 122
PENDING, DONE, FAILED = 1, 2, 3
MISMATCH, SITES_DIFFER, HAS_FUTURE, POLLED, ON_STREAM, STARTED = 1, 2, 4, 8, 16, 32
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
