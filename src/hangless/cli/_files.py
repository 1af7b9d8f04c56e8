"""Reads one file that `explain` was given. Its content says what it is, and nothing in it is trusted."""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from hangless.record import _layout as layout
from hangless.record._folders import is_locked
from hangless.record._layout import UnreadableError
from hangless.record._reader import open_ledger
from hangless.record._report import Report, decode_report
from hangless.record._snapshot import RankSnapshot

_LARGEST_FILE = 512 * 2**20
_LARGEST_JOB = 2**20
_HEAD_BYTES = 4096
_SEARCHED_BYTES = 32 * 2**20  # Of a JSON object, whose keys a tool may have put in another order.
_HISTORY = 512
_REPORT = re.compile(r'\s*\{.*?"hangless-report"', re.DOTALL)


class ForeignError(UnreadableError):
    """Nothing suggests that the file is one of ours."""


@dataclass(frozen=True)
class Ledger:
    job: str
    world_size: int
    rank: RankSnapshot
    in_use: bool
    cut_off: bool


def read_file(path: Path) -> Report | Ledger:
    """Raises OSError or UnreadableError."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe or a device may block, or disturb it.
        raise ForeignError("not a regular file; save it to one first")
    if not status.st_size:
        raise ForeignError("an empty file")
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        is_ledger = head.startswith(layout.MAGIC)
        if _as_text(head).lstrip().startswith("{"):
            head += file.read(_SEARCHED_BYTES)
        if not is_ledger and not _REPORT.match(_as_text(head)):
            raise ForeignError("neither a hangless report nor a ledger")
        if status.st_size > _LARGEST_FILE:
            raise UnreadableError(f"larger than the limit of {_LARGEST_FILE // 2**20} MiB")
        found = _read_ledger(path) if is_ledger else decode_report(_as_text(head + file.read(_LARGEST_FILE)))
    world_size = found.world_size if isinstance(found, Ledger) else found.snapshot.world_size
    if not 0 < world_size <= _LARGEST_JOB:
        raise UnreadableError(f"damaged: it speaks of a job of {world_size} ranks")
    return found


def _as_text(data: bytes) -> str:
    """On its way to a ticket, a report may be saved again with a BOM, as UTF-16 or in a code page."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _read_ledger(path: Path) -> Ledger:
    reader = open_ledger(path)
    try:
        rank = reader.snapshot(_HISTORY)
        cut_off = os.fstat(reader.fd).st_size < reader.header().notes_end
        if cut_off:  # As for notes that its rank could not write: what is missing proves nothing.
            rank = replace(rank, unrecorded=rank.unrecorded + 1)
        in_use = False
        with contextlib.suppress(OSError):  # A copy may lie on a file system without locks.
            in_use = is_locked(reader.fd)
        return Ledger(reader.identity.job, reader.identity.world_size, rank, in_use, cut_off)
    finally:
        reader.close()
