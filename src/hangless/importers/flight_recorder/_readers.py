"""Hands dumps to reader processes, which keep a hostile file from harming this one and use more cores."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec

from hangless.importers.flight_recorder._dump import Dump
from hangless.importers.flight_recorder._reader_process import cpu_time_limit, receive, send

_Label = TypeVar("_Label")

LARGEST_DUMP = 256 * 2**20
_MAX_READERS = 8
_DUMPS_PER_READER = 16  # Fewer are not worth the start of another.
# Not `-m`, which would import from the current folder, where the files under examination may lie.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from hangless.importers.flight_recorder._reader_process import serve; serve()"
)
_decode = msgspec.msgpack.Decoder(Dump | str).decode


class Reader:
    """One process, started again whenever a dump has ended it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._size = 0

    def begin(self, data: bytes) -> None:
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *filter(None, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._size = len(data)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `finish` reports it.
            send(self._process.stdin, data)

    def finish(self) -> Dump | str:
        """The dump, or why it is refused."""
        assert self._process
        assert self._process.stdout
        if (answer := receive(self._process.stdout)) is not None:
            result: Dump | str = _decode(answer)
            return result
        status = self._process.wait()
        self.close()
        if status == -signal.SIGPROF:
            return f"decoding takes longer than the limit of {cpu_time_limit(self._size):.0f} s for its size"
        if status == -signal.SIGSEGV:
            return "nested far deeper than any dump"
        return f"the process that decodes it ended with status {status}"

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def read_dumps(files: Iterable[tuple[_Label, bytes]], count: int) -> Iterator[tuple[_Label, Dump | str]]:
    """In the order given. `count` is about how many there are."""
    wanted = min(_MAX_READERS, len(os.sched_getaffinity(0)), 1 + count // _DUMPS_PER_READER)
    readers = [Reader() for _ in range(wanted)]
    idle, busy = list(readers), deque[tuple[_Label, Reader]]()
    try:
        for label, data in files:
            if not idle:
                earlier, reader = busy.popleft()
                yield earlier, reader.finish()
                idle.append(reader)
            busy.append((label, idle.pop()))
            busy[-1][1].begin(data)
        for label, reader in busy:
            yield label, reader.finish()
    finally:
        for reader in readers:
            reader.close()
