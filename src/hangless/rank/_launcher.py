"""What a rank tells `hangless run`: which jobs it joins, and what becomes of it before and after those.

The launcher needs that to find the ledgers, and to know which ranks are handling an error. It then prints
the verdict, in place of the ranks and the monitor. Outside `hangless run`, nothing here has any effect.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import time
import traceback
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from hangless.monitor._protocol import JobInfo
from hangless.record._event_settings import EventSettings
from hangless.record._frames import library_folders, sanitize
from hangless.record._run_folder import Arrival, ProcessState, RunFolder
from hangless.record._snapshot import Departure, Failure
from hangless.record._verdict import Verdict

# Not one of the signals that a job's `StackDump` may take.
_DUMP_SIGNAL = signal.SIGRTMAX - 4
_MAX_TRACEBACK_LENGTH = 100_000

# There is no lock, because signal handlers and forked children get here too. Of two threads that change
# the state at the same moment, one change may be lost, which at worst shortens or lengthens a grace.
_state = ProcessState()
_grace_ends: list[float] = []
"""When each open `hangless.grace` block runs out."""


def is_watching() -> bool:
    """Whether this process runs under `hangless run`."""
    return RunFolder.inherited() is not None


def _launcher_rank() -> int | None:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


def _update(**changes: Any) -> None:
    global _state
    if folder := RunFolder.inherited():
        _state = replace(_state, launcher_rank=_launcher_rank(), **changes)
        folder.write_state(_state)


def on_torch_import() -> bool:
    """Makes the stack of a launched rank readable without a watchdog. Returns whether this is such a rank."""
    folder = RunFolder.inherited()
    # The rank's own children, such as DataLoader workers, inherit the folder too.
    if folder is None or not folder.path.name.startswith(folder.prefix_for(os.getppid())):
        return False
    dump_signal = 0
    if signal.getsignal(_DUMP_SIGNAL) == signal.SIG_DFL:
        with contextlib.suppress(OSError):
            fd = os.open(folder.dump_path(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            faulthandler.register(_DUMP_SIGNAL, fd, all_threads=False)
            dump_signal = _DUMP_SIGNAL
    _update(libraries=library_folders(), dump_signal=dump_signal)
    return True


def record_arrival(job: JobInfo, rank: int, events: EventSettings) -> None:
    """Notes that this process has joined a job."""
    if folder := RunFolder.inherited():
        folders = job.ledger_folder, job.report_folder
        folder.add_arrival(Arrival(job.name, *folders, rank, _launcher_rank(), job.role, events))


def note_fatal_exception(failure: Failure) -> None:
    """Notes the exception that ends this process, which may have no ledger to note it in."""
    _update(left=Departure(time.monotonic(), "exited", failure=failure))


def note_error() -> None:
    """Notes that this process is given the error for a failed group, which it may catch."""
    if not _state.got_error:
        _update(got_error=True, grace_until=max(_grace_ends, default=0.0))


@contextlib.contextmanager
def grace(seconds: float) -> Iterator[None]:
    """Notes a `hangless.grace` block. It also counts once the rank has destroyed its groups."""
    ends_at = time.monotonic() + seconds
    _grace_ends.append(ends_at)
    _note_graces(ends_at)
    try:
        yield
    finally:
        _grace_ends.remove(ends_at)
        _note_graces(min(ends_at, time.monotonic()))


def _note_graces(until: float) -> None:
    if _state.got_error:  # A healthy job writes nothing.
        _update(grace_until=max([until, *_grace_ends]))


def hand_over_traceback(error: BaseException, verdict: Verdict) -> bool:
    """Leaves an uncaught exception, which has this verdict behind it, for the launcher to print.

    The launcher merges equal tracebacks, and prints the verdict only once. Returns False if there is none.
    """
    text = "".join(traceback.format_exception(error)).replace(verdict.message, "(the verdict follows)")
    has_own_error = getattr(error, "verdict", None) is not verdict or error.__context__ is not None
    _update(verdict=verdict, traceback=sanitize(text, _MAX_TRACEBACK_LENGTH), has_own_error=has_own_error)
    return is_watching()
