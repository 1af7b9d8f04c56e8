"""What a process's open descriptors say about it: which jobs it is in, and its graces outside any job."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator

from hangless import _native
from hangless.record._layout import UnreadableError
from hangless.record._notes import Identity
from hangless.record._reader import open_ledger

# What a link under /proc/PID/fd reads if it leads to a ledger, which may be a file or live in memory only.
_LEDGER_LINK = re.compile(
    r"(?:(?P<folder>/.*)/rank-\d+\.ledger|/memfd:hangless-ledger)(?: \(deleted\))?", re.DOTALL
)
_GRACE_NAME = "hangless-grace-until-"
_GRACE_LINK = re.compile(rf"/memfd:{_GRACE_NAME}(?P<end>\d+\.\d+)(?: \(deleted\))?")


def _links(pid: int, pattern: re.Pattern[str]) -> Iterator[tuple[str, re.Match[str]]]:
    """The paths under /proc of the process's descriptors whose target matches."""
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                path = f"/proc/{pid}/fd/{fd}"
                if found := pattern.fullmatch(os.readlink(path)):
                    yield path, found


def ledgers_held_by(pid: int) -> Iterator[tuple[str, str | None]]:
    """For each ledger that the process has open: a path under /proc, and its folder if it has one."""
    return ((path, found["folder"]) for path, found in _links(pid, _LEDGER_LINK) if os.path.isfile(path))


def identities_held_by(pid: int) -> list[Identity]:
    """Whose ledgers the process has open. One that only reads a ledger, as a launcher does, has it too."""
    identities = []
    for path, _ in ledgers_held_by(pid):
        with contextlib.suppress(OSError, UnreadableError), contextlib.closing(open_ledger(path)) as ledger:
            identities.append(ledger.identity)
    return identities


@contextlib.contextmanager
def grace_without_ledger(seconds: float) -> Iterator[None]:
    """Shows a `hangless.grace` section of a process that is in no job, by the name of an empty file.

    The monitor goes on watching a rank that has destroyed its group, and so closed its ledger.
    """
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):  # A lack of descriptors must not fail the user's block.
            cleanup.callback(os.close, _native.memfd(f"{_GRACE_NAME}{time.monotonic() + seconds:f}"))
        yield


def grace_ends(pid: int) -> list[float]:
    """When each of the process's open `grace_without_ledger` sections runs out, on the monotonic clock."""
    return [float(found["end"]) for _, found in _links(pid, _GRACE_LINK)]
