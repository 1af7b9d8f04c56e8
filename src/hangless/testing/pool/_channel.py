"""One-way message channels between a pool and its ranks."""

from __future__ import annotations

import os
import pickle
import struct
from pathlib import Path

_LENGTH = struct.Struct("Q")


class Channel:
    """Pickled messages over a named pipe in a private folder.

    Both sides open it for reading and writing, so opening never blocks and a write never meets SIGPIPE.

    `multiprocessing.connection.Connection` cannot be used: its `recv` blocks until a message is whole. A rank
    that is stopped or killed in the middle of a long reply would hang the caller, and tests do stop and kill
    ranks.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        self._buffer = bytearray()

    @classmethod
    def create(cls, path: Path) -> Channel:
        """Make the pipe and open it. The other side only opens it."""
        os.mkfifo(path, 0o600)
        return cls(path)

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        os.close(self._descriptor)

    def send(self, message: object) -> None:
        """Write one message. Threads that share a channel must take turns, or long messages would mix."""
        body = pickle.dumps(message)
        left = memoryview(_LENGTH.pack(len(body)) + body)
        while left:
            left = left[os.write(self._descriptor, left) :]

    def read(self) -> list[object]:
        """Read once, and return the messages that are now whole. This blocks only if the pipe is empty."""
        self._buffer += os.read(self._descriptor, 1 << 16)
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
