"""What the kernel says about another process. None of it needs that process's help."""

from __future__ import annotations

import fcntl
import os
import re
import struct
from typing import NamedTuple

# Values of `Status.state`.
RUNNING = "R"
STOPPED = "T"  # By a signal.
TRACED = "t"  # Stopped by a debugger.
ZOMBIE = "Z"
DEAD = "X"

# Indices of the fields of /proc/<pid>/stat, counted from the one after the command's name.
_STATE = 0
_FLAGS = 6
_USER_TIME = 11
_SYSTEM_TIME = 12
_START_TIME = 19
_EXIT_CODE = 49
# The kernel's flag for a thread that has begun to exit.
_PF_EXITING = 0x4
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")

# From <linux/pidfd.h>. Of `struct pidfd_info` we use only the first field, `mask`, and `exit_code`.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")


class Status(NamedTuple):
    """The state of a process or a thread."""

    state: str
    """One letter, as `ps` shows it."""
    started: int
    """Clock ticks from boot to its start. With the pid, this identifies a process even if pids are reused."""
    exiting: bool
    wait_status: int
    """How it ends, in the form that `os.waitpid` gives. It is 0 until it begins to exit."""
    processor_time: float = 0.0
    """The seconds for which it has run."""


def _read(path: str) -> str:
    """Reads a file of /proc, or returns "" if its process is gone.

    Any other error, such as a lack of descriptors, proves nothing about the process, and is raised.
    """
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return ""


def status_of(pid: int, thread: int | None = None) -> Status | None:
    """The status of a thread, by default the main one. None if it is gone."""
    stat = _read(f"/proc/{pid}/task/{thread or pid}/stat")
    fields = stat.rpartition(")")[2].split()  # The command's name may contain spaces and brackets.
    if len(fields) <= _START_TIME:
        return None
    return Status(
        state=fields[_STATE],
        started=int(fields[_START_TIME]),
        exiting=bool(int(fields[_FLAGS]) & _PF_EXITING),
        wait_status=int(fields[_EXIT_CODE]) if len(fields) > _EXIT_CODE else 0,
        processor_time=(int(fields[_USER_TIME]) + int(fields[_SYSTEM_TIME])) / _TICKS_PER_SECOND,
    )


def reaped_status(pidfd: int) -> int | None:
    """The wait status of a process that its parent has collected. None before Linux 6.15."""
    try:
        answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    except OSError:
        return None
    mask, wait_status = _PIDFD_INFO.unpack(answer)
    return wait_status if mask & _PIDFD_INFO_EXIT else None


def _status_field(pid: int, thread: int, name: str) -> str | None:
    found = re.search(rf"^{name}:\s*(\S+)", _read(f"/proc/{pid}/task/{thread}/status"), re.MULTILINE)
    return found[1] if found else None


def times_slept(pid: int, thread: int) -> int:
    """How often a thread has gone to sleep of its own accord."""
    return int(_status_field(pid, thread, "voluntary_ctxt_switches") or 0)


def parent_of(pid: int) -> int:
    """The pid of a process's parent. 0 if it has none, or if that cannot be read."""
    try:
        return int(_status_field(pid, pid, "PPid") or 0)
    except OSError:
        return 0


def has_signal_handler(pid: int, number: int) -> bool:
    """Whether the process has a handler for this signal."""
    caught = int(_status_field(pid, pid, "SigCgt") or "0", 16)
    return bool(caught & (1 << (number - 1)))


def running_threads(pid: int) -> list[int]:
    """The ids of the process's threads that run, or are ready to."""
    try:
        threads = [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []
    statuses = {thread: status_of(pid, thread) for thread in threads}
    return [thread for thread, status in statuses.items() if status and status.state == RUNNING]
