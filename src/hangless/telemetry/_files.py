"""The event files: where they are, how a line is added, and when they are removed.

They lie in the root, beside the jobs' folders. Each user has a file for each host, because appends from
several hosts can overwrite each other on a network file system.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import stat
import time
from pathlib import Path

from hangless.record._events import Event, encode_event
from hangless.record._folders import make_root

# A host's file is put aside at this size, so that the oldest events can be removed as whole files.
MAX_FILE_BYTES = 4 * 2**20
# How much of one user's events a root keeps, and for how long.
MAX_KEPT_BYTES = 64 * 2**20
MAX_KEPT_SECONDS = 90 * 24 * 3600
_NAME = re.compile(r"events-.+-\d+(~[0-9a-f]+)?\.jsonl")


def _own_stem() -> str:
    host = re.sub(r"[^A-Za-z0-9._-]", "_", socket.gethostname()) or "_"
    return f"events-{host}-{os.getuid()}"


def is_event_file(path: Path) -> bool:
    """Whether it has the name of one."""
    return bool(_NAME.fullmatch(path.name))


def event_files(root: Path) -> list[Path]:
    """The event files of all hosts and users in this root. Raises OSError if it cannot be listed."""
    return sorted(filter(is_event_file, root.iterdir()))


def own_event_files(root: Path) -> list[Path]:
    """Those of `event_files` that this user has written on this host."""
    return [path for path in event_files(root) if path.stem.partition("~")[0] == _own_stem()]


def append_event(root: Path, event: Event) -> None:
    """Adds a line to this host's file, and keeps the root's events within their limits. Raises OSError."""
    path = root / f"{_own_stem()}.jsonl"
    with open(_create(path), "r+b", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.getuid() or not stat.S_ISREG(status.st_mode):
            raise PermissionError(f"{path} belongs to someone else")
        # A full disk may have cut the last line off. This one must not become part of it.
        line = (b"\n" if _is_cut_off(file.fileno(), status.st_size) else b"") + encode_event(event)
        # One write in append mode, so that the lines of several processes do not mix.
        if file.write(line) != len(line):
            raise OSError(f"there is no room left in {root}")
    if status.st_size + len(line) >= MAX_FILE_BYTES:
        with contextlib.suppress(FileNotFoundError):  # Another process has put it aside.
            path.rename(path.with_name(f"{path.stem}~{time.time_ns():x}.jsonl"))
    _prune(root)


def _is_cut_off(fd: int, size: int) -> bool:
    """Whether the file, which had this size, ends in an unfinished line that nobody is writing."""
    if not size or os.pread(fd, 1, size - 1) == b"\n":
        return False
    # A file grows page by page during a write, for which Linux locks the inode.
    # Setting the file's times waits for that lock. Unlike a lock of ours, no stopped rank can hold it.
    os.utime(fd)
    return os.fstat(fd).st_size == size


def _create(path: Path) -> int:
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    return make_root(path.parent, lambda: os.open(path, flags, 0o600))


def _prune(root: Path) -> None:
    """Removes this user's files beyond the limits, those that were last written longest ago first."""
    own = []
    with contextlib.suppress(OSError):
        for path in event_files(root):
            with contextlib.suppress(OSError):
                status = path.lstat()
                if status.st_uid == os.getuid():
                    own.append((status.st_mtime, status.st_size, path))
    total = 0
    for written_at, size, path in sorted(own, reverse=True):
        total += size
        if total > MAX_KEPT_BYTES or time.time() - written_at > MAX_KEPT_SECONDS:
            with contextlib.suppress(OSError):
                path.unlink()
