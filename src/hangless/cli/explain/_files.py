"""Reads a report or a ledger that `explain` was given. Nothing in it is trusted."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass

from msgspec.structs import replace

from hangless import _native
from hangless.cli.explain._source import FileKind, Source
from hangless.importers.flight_recorder._format import as_text
from hangless.record._folders import is_locked
from hangless.record._layout import UnreadableError
from hangless.record._reader import LedgerReader, open_ledger
from hangless.record._report import Report, decode_report
from hangless.record._snapshot import RankSnapshot

# A damaged or hostile file must not exhaust the memory, whether by its size or by the job that it claims.
_MAX_FILE_BYTES = 512 * 2**20
_MAX_WORLD_SIZE = 2**20


@dataclass(frozen=True)
class Ledger:
    """What was read from one rank's ledger file."""

    job: str
    world_size: int
    rank: RankSnapshot
    in_use: bool
    """Whether a process still holds the file's lock, which means that the job is running."""
    cut_off: bool
    """Whether the file ends before the last of its notes."""


def read_file(source: Source, history: int) -> Report | Ledger:
    """Read a report, or a ledger with up to `history` past calls. Raises OSError or UnreadableError."""
    if source.size > _MAX_FILE_BYTES:
        raise UnreadableError(f"larger than the limit of {_MAX_FILE_BYTES // 2**20} MiB")
    found: Report | Ledger
    if source.kind is FileKind.LEDGER:
        with contextlib.closing(_open(source)) as reader:
            found = _read_ledger(reader, history)
    else:
        found = decode_report(as_text(source.content(_MAX_FILE_BYTES)))
    world_size = found.world_size if isinstance(found, Ledger) else found.snapshot.world_size
    if not 0 < world_size <= _MAX_WORLD_SIZE:
        raise UnreadableError(f"damaged: it speaks of a job of {world_size} ranks")
    return found


def _open(source: Source) -> LedgerReader:
    """Open a ledger. The reader needs a plain file, so a pipe or a gzipped file is first copied to memory."""
    if not (source.is_pipe or source.gzipped):
        return open_ledger(source.path)
    with open(_native.memfd("ledger"), "wb") as copy:
        copy.write(source.content(_MAX_FILE_BYTES))
        copy.flush()
        return open_ledger(f"/proc/self/fd/{copy.fileno()}")


def _read_ledger(reader: LedgerReader, history: int) -> Ledger:
    rank = reader.snapshot(history)
    cut_off = os.fstat(reader.fd).st_size < reader.header().notes_end
    if cut_off:  # Count it as unrecorded, so that the diagnosis concludes nothing from what is missing.
        rank = replace(rank, unrecorded=rank.unrecorded + 1)
    in_use = False
    with contextlib.suppress(OSError):  # A copy may lie on a file system without locks.
        in_use = is_locked(reader.fd)
    return Ledger(reader.identity.job, reader.identity.world_size, rank, in_use, cut_off)
