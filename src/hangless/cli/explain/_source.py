"""One input of `explain`, a file or a pipe, gzipped or not. Its content says what it is."""

from __future__ import annotations

import contextlib
import gzip
import io
import itertools
import os
import re
import select
import stat
import sys
import zlib
from collections.abc import Generator, Iterator
from enum import Enum, auto
from pathlib import Path
from typing import IO, cast

from hangless.importers.flight_recorder._format import as_text, is_pickle
from hangless.record import _layout as layout
from hangless.record._layout import UnreadableError

STANDARD_INPUT = Path("-")
_CHUNK_BYTES = 2**16
# How far a JSON object is searched for a key that identifies it. A tool may have reordered the keys.
_MAX_SEARCHED_CHUNKS = 512
_GZIP_MAGIC = b"\x1f\x8b"
# Refuses gzip bombs. A log of one repeated line inflates by less than this factor, a run of one byte by more.
_MAX_INFLATION = 500
# Up to this much content, the factor does not matter.
_ALWAYS_ALLOWED_BYTES = 64 * 2**20
# A pipe on standard input that stays empty this long is ignored. Its writer may need a moment to start.
_PIPE_TIMEOUT = 1
# Paths that stand for an open descriptor, as from a shell's `<(...)`. They are read once, like a pipe.
_OPEN_PIPE = re.compile(r"/dev/stdin|/dev/fd/\d+|/proc/self/fd/\d+")
# Keys that mark JSON as a Flight Recorder dump.
_DUMP_KEY = re.compile(r'"(?:pg_config|profiling_name|collective_seq_id)"\s*:')


class NotOurFileError(UnreadableError):
    """Nothing suggests that `explain` is meant to read this file."""


class FileKind(Enum):
    """What a file is, judging by its first bytes."""

    REPORT = auto()
    LEDGER = auto()
    DUMP = auto()
    TEXT = auto()
    OTHER_PICKLE = auto()
    BINARY = auto()


class Source:
    """A file or pipe whose kind is known, and whose content can be read on demand."""

    def __init__(self, path: Path, *, explicit: bool) -> None:
        """Read enough to recognise the content. Raises OSError or UnreadableError.

        `explicit` says that the user named this path, and not a folder above it.
        """
        self.path = path
        self.explicit = explicit
        self.name = "standard input" if path == STANDARD_INPUT else str(path)
        self.is_pipe = path == STANDARD_INPUT or bool(_OPEN_PIPE.fullmatch(self.name))
        self.size = 0
        self.written_at = 0.0
        self.gzipped = False
        self.consumed = 0
        """How many bytes the latest pass has read, counted before they are inflated."""
        if not self.is_pipe:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):  # Opening a pipe or a device may block, or disturb it.
                raise NotOurFileError("not a regular file; save it to one, or pass it as - on standard input")
            self.size = status.st_size
            self.written_at = status.st_mtime
        chunks = self._read()
        head: list[bytes] = []
        self.kind = _recognise(chunks, head)
        # A pipe cannot be read again, so what was read is kept. A file is closed, as there may be thousands.
        self._rest = itertools.chain(head, chunks) if self.is_pipe else None
        if not self.is_pipe:
            chunks.close()

    def chunks(self) -> Iterator[bytes]:
        """Iterate over the content, inflated if it is gzipped. A pipe's content can be read only once."""
        return self._rest or self._read()

    def content(self, limit: int) -> bytes:
        """Return the whole content, or raise UnreadableError if it exceeds `limit` bytes."""
        too_large = UnreadableError(f"larger than the limit of {limit // 2**20} MiB")
        if self.size > limit:
            raise too_large
        whole = io.BytesIO()
        for chunk in self.chunks():
            whole.write(chunk)
            if whole.tell() > limit:
                raise too_large
        return whole.getvalue()

    def _read(self) -> Generator[bytes]:
        with contextlib.ExitStack() as stack:
            if self.path != STANDARD_INPUT:
                file: IO[bytes] = stack.enter_context(self.path.open("rb"))
            elif sys.stdin is None:
                raise NotOurFileError("it is closed")
            else:
                file = sys.stdin.buffer
            counted = _CountingReader(file)
            self.gzipped = counted.first == _GZIP_MAGIC
            read = gzip.GzipFile(fileobj=cast(IO[bytes], counted)).read1 if self.gzipped else counted.read
            inflated = 0
            try:
                while chunk := read(_CHUNK_BYTES):
                    self.consumed = counted.count
                    inflated = inflated + len(chunk)
                    if inflated > max(_ALWAYS_ALLOWED_BYTES, _MAX_INFLATION * counted.count):
                        raise UnreadableError(
                            f"it inflates past the limit of {_MAX_INFLATION} times its size"
                        )
                    yield chunk
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise UnreadableError(f"a gzip file that is cut off or damaged ({error})") from None


class _CountingReader:
    """A stream that counts the bytes read, and shows its first two in advance.

    On a pipe, `peek` may return fewer bytes than are needed to recognise gzip.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.count = 0
        self.first = file.read(len(_GZIP_MAGIC))

    def read(self, size: int) -> bytes:
        held = self.first[self.count : self.count + size]
        data = held + self._file.read(size - len(held))
        self.count += len(data)
        return data


def _recognise(chunks: Iterator[bytes], head: list[bytes]) -> FileKind:
    """Tell a file's kind from its first chunks, which are appended to `head`."""
    head += itertools.islice(chunks, 1)
    if not head:
        raise NotOurFileError("an empty file")
    if head[0].startswith(layout.MAGIC) and b"\0" in head[0][:16]:  # A log may begin with HANGLESS_DIR=.
        return FileKind.LEDGER
    if is_pickle(head[0]):
        return (
            FileKind.DUMP
            if b"pg_config" in head[0] or b"profiling_name" in head[0]
            else FileKind.OTHER_PICKLE
        )
    text = as_text(head[0])
    if text.lstrip().startswith("{"):
        if not ('"hangless-report"' in text or _DUMP_KEY.search(text)):
            with contextlib.suppress(UnreadableError):
                head += itertools.islice(chunks, _MAX_SEARCHED_CHUNKS)
            text = as_text(b"".join(head))
        if '"hangless-report"' in text:
            return FileKind.REPORT
        if _DUMP_KEY.search(text):
            return FileKind.DUMP
    return FileKind.BINARY if "\0" in text[:1024] else FileKind.TEXT


def is_input_piped() -> bool:
    """Whether data is waiting on standard input. An inherited pipe, as under ssh, may stay empty for ever."""
    try:
        status = os.fstat(sys.stdin.fileno())
        if stat.S_ISFIFO(status.st_mode):
            poll = select.poll()
            poll.register(sys.stdin, select.POLLIN)
            return any(events & select.POLLIN for _, events in poll.poll(_PIPE_TIMEOUT * 1000))
    except (AttributeError, OSError, ValueError):
        return False
    return stat.S_ISREG(status.st_mode) and status.st_size > 0
