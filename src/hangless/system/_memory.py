"""How much more memory this process can get, within the limits of its container or batch job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# For each version of cgroups: the controller's name in /proc, the files of limit and use, and the entries of
# memory.stat that count cached files, which the kernel gives up when memory is short.
_VERSIONS = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_memory() -> int:
    """In bytes. Inside a container, the figure that psutil gives is the whole machine's."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    """The room left in this process's cgroup, and in each one above it that has a limit."""
    lines = []
    with contextlib.suppress(OSError):
        lines = _OWN_CGROUPS.read_text().splitlines()
    for line in lines:
        _, controller, path = line.split(":", 2)
        if controller not in _VERSIONS:
            continue
        limit, use, caches = _VERSIONS[controller]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = _CGROUPS / controller / group
            with contextlib.suppress(OSError, ValueError, KeyError):  # A limit of "max" is no number.
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(counts[name]) for name in caches)
                yield int((folder / limit).read_text()) - int((folder / use).read_text()) + cached
