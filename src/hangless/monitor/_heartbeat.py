"""The file in which a monitor shows its ranks that its loop still runs.

It is a memory file with two words: a count of the loop's turns, and the monitor's pid. Reading it wakes
nobody, so it costs a healthy job almost nothing.
"""

from __future__ import annotations

import contextlib
import os
import struct
from typing import NamedTuple

FD = 0
"""The file's descriptor in the monitor, which gets it as its standard input."""
_WORD = struct.Struct("<Q")
PID_OFFSET = _WORD.size
_FILE = struct.Struct("<2Q")


class Reading(NamedTuple):
    """The file's contents at one moment."""

    turns: int
    """0 while the monitor imports modules, which may take any time on a slow file system."""
    pid: int
    """0 until the monitor's process exists."""


def read(fd: int) -> Reading:
    return Reading(*_FILE.unpack(os.pread(fd, _FILE.size, 0).ljust(_FILE.size, b"\0")))


class MonitorHeartbeat:
    """The monitor's side of the file."""

    def __init__(self) -> None:
        self._turns = 0

    def beat(self) -> None:
        self._turns += 1
        self._write(self._turns)

    def pause(self) -> None:
        """Tells the ranks that the monitor is about to import modules. The next beat ends the pause."""
        self._write(0)

    @staticmethod
    def _write(turns: int) -> None:
        with contextlib.suppress(OSError):  # A limit on the size of files applies to this one too.
            os.pwrite(FD, _WORD.pack(turns), 0)
