"""What the kernel says about another process. None of it needs that process's help."""

from __future__ import annotations

import fcntl
import os
import re
import struct
from typing import NamedTuple

_EXITING = 0x4
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")


class Status(NamedTuple):
    state: str
    started: int
    exiting: bool
    wait_status: int


def _read(path: str) -> str:
    """Empty if the process is gone. Any other error, such as a lack of descriptors, proves nothing."""
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return ""


def status_of(pid: int, thread: int | None = None) -> Status | None:
    fields = _read(f"/proc/{pid}/task/{thread or pid}/stat").rpartition(")")[2].split()
    if len(fields) < 20:
        return None
    wait_status = int(fields[49]) if len(fields) > 49 else 0
    return Status(fields[0], int(fields[19]), bool(int(fields[6]) & _EXITING), wait_status)


def reaped_status(pidfd: int) -> int | None:
    """The wait status of a process that its parent has collected. Linux 6.15 and later keep it."""
    try:
        answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    except OSError:
        return None
    given, wait_status = _PIDFD_INFO.unpack(answer)
    return wait_status if given & _PIDFD_INFO_EXIT else None


def _field(pid: int, thread: int, name: str) -> str | None:
    found = re.search(rf"^{name}:\s*(\S+)", _read(f"/proc/{pid}/task/{thread}/status"), re.MULTILINE)
    return found[1] if found else None


def times_slept(pid: int, thread: int) -> int:
    return int(_field(pid, thread, "voluntary_ctxt_switches") or 0)


def catches(pid: int, number: int) -> bool:
    return bool(int(_field(pid, pid, "SigCgt") or "0", 16) >> (number - 1) & 1)


def running_threads(pid: int) -> list[int]:
    try:
        threads = [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []
    return [thread for thread in threads if (status := status_of(pid, thread)) and status.state == "R"]
