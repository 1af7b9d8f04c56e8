"""The temporary folder through which `hangless run`, its ranks and their monitors inform each other.

It lasts as long as the launcher and is emptied before each restart, so it is no stored format. Ranks and
monitors find it in a variable that they inherit. A write that fails costs detail and never raises.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from hangless.record._event_settings import EventSettings
from hangless.record._snapshot import Departure
from hangless.record._verdict import Verdict
from hangless.system._json import from_json, to_json

_T = TypeVar("_T")

VARIABLE = "_HANGLESS_RUN"
"""Names the folder. `c10d/_autoload.py` has this name too, since it cannot import this module."""
KEPT_PREFIX = "of-job-"
"""Begins the names of the files that belong to one job, and so need not go before a restart."""


class Arrival(Struct, frozen=True):
    """A process has joined a job."""

    job: str
    ledger_folder: str | None
    report_folder: str | None
    rank: int
    launcher_rank: int | None
    """The rank that the launcher gave this process. A shrink changes `rank`, but not this."""
    role: str = ""
    """The job's `JobInfo.role`. It is empty for the job that the launcher started."""
    events: EventSettings = EventSettings()
    """The program may have set options that the launcher does not know."""


class LaunchedRank(Struct, frozen=True):
    """A process that the launcher has started."""

    rank: int
    pid: int
    started: int
    """Its start time in clock ticks, which tells it from a later process with its pid."""
    world_size: int


class ProcessState(Struct, frozen=True, omit_defaults=True):
    """What a rank's process says of itself. Unlike a ledger, it holds before and after any job."""

    launcher_rank: int | None = None
    libraries: tuple[str, ...] = ()
    """Folders whose code is not the user's."""
    dump_signal: int = 0
    """The signal on which it writes a stack to its `dump_path`; 0 if there is none."""
    left: Departure | None = None
    """How it ended, if that was by an uncaught exception."""
    got_error: bool = False
    """It has been given a `CollectiveError`, or torch's own error for another rank's fault."""
    grace_until: float = 0.0
    """When its `hangless.grace` blocks have ended, or will have run out. Kept only after `got_error`."""
    verdict: Verdict | None = None
    """The verdict behind the uncaught exception that ends it."""
    traceback: str = ""
    """That exception's traceback, without the verdict's text."""
    has_own_error: bool = False
    """That traceback also holds an exception of another type."""


class RunFolder:
    """Reads and writes the folder's files."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def inherited(cls) -> RunFolder | None:
        """The folder of the `hangless run` that this process runs under, if it does."""
        path = os.environ.get(VARIABLE, "")
        return cls(Path(path)) if os.access(path, os.W_OK) else None

    @staticmethod
    def prefix_for(launcher_pid: int) -> str:
        """What the name of that launcher's folder begins with."""
        return f"hangless-run-{launcher_pid}-"

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            for path in self.path.iterdir():
                if not path.name.startswith(KEPT_PREFIX):
                    path.unlink(missing_ok=True)

    def add_arrival(self, arrival: Arrival) -> None:
        self._append("arrivals", arrival)

    def arrivals(self) -> list[Arrival]:
        """The arrivals so far, oldest first."""
        return self._read_lines("arrivals", Arrival)

    def write_launched(self, ranks: list[LaunchedRank]) -> None:
        self._write("launched", ranks)

    def launched(self) -> list[LaunchedRank]:
        """The ranks that the launcher has started on this host."""
        return self._read("launched", list[LaunchedRank]) or []

    def write_state(self, state: ProcessState) -> None:
        """Replaces the state of this process."""
        self._write(f"{os.getpid()}.state", state)

    def state_of(self, pid: int) -> ProcessState:
        return self._read(f"{pid}.state", ProcessState) or ProcessState()

    def states(self) -> list[ProcessState]:
        """The states of all processes. A rank may have several, as when it is a shell script."""
        return [self.state_of(int(path.stem)) for path in sorted(self.path.glob("*.state"))]

    def dump_path(self, pid: int) -> Path:
        return self.path / f"{pid}.stack"

    def request_end(self, verdict: Verdict) -> bool:
        """Has the launcher end its ranks and fail with this verdict. Returns whether it could be told."""
        return self._write("end", verdict)

    def requested_end(self) -> Verdict | None:
        return self._read("end", Verdict)

    def report_watched_failure(self, verdict: Verdict, *, ends_job: bool) -> None:
        """Keeps a verdict on a watched group. `ends_job` says that it proves that the job cannot go on."""
        if ends_job:
            self._append("proofs", verdict)
        self._append("watched", verdict)

    def watched_failures(self) -> list[Verdict]:
        """The verdicts on watched groups, oldest first."""
        return self._read_lines("watched", Verdict)

    def proved_failures(self) -> list[Verdict]:
        return self._read_lines("proofs", Verdict)

    def claim_printing(self, message: str) -> bool:
        """Whether the caller is the first to ask for this verdict. Launcher and monitor both ask."""
        headline = message.partition("\n")[0].encode(errors="replace")
        try:
            (self.path / f"{hashlib.blake2b(headline, digest_size=8).hexdigest()}.printed").touch(
                exist_ok=False
            )
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def _append(self, name: str, value: object) -> None:
        # One unbuffered write in append mode, so that the lines of several processes do not mix.
        with contextlib.suppress(OSError), open(self.path / name, "ab", buffering=0) as lines:
            lines.write(f"{to_json(value)}\n".encode())

    def _read_lines(self, name: str, kind: type[_T]) -> list[_T]:
        values: list[_T] = []
        with contextlib.suppress(OSError):
            for line in (self.path / name).read_bytes().split(b"\n"):
                with contextlib.suppress(ValueError):  # It is unfinished, or a full disk has cut it off.
                    values.append(from_json(line, kind))
        return values

    def _write(self, name: str, value: object) -> bool:
        # Written under another name and then renamed, so that a reader never sees half of it.
        draft = self.path / f"{name}.{os.urandom(4).hex()}"
        with contextlib.suppress(OSError):
            draft.write_bytes(to_json(value).encode())
            draft.replace(self.path / name)
            return True
        return False

    def _read(self, name: str, kind: type[_T]) -> _T | None:
        try:
            return from_json((self.path / name).read_bytes(), kind)
        except (OSError, ValueError):
            return None


def request_end(verdict: Verdict) -> bool:
    """Has `hangless run` end this host's ranks and fail with this verdict. False if there is none to tell."""
    folder = RunFolder.inherited()
    return folder is not None and folder.request_end(verdict)


def report_watched_failure(verdict: Verdict, *, ends_job: bool) -> None:
    """Tells `hangless run` of a verdict on a watched group, if this process runs under it."""
    if folder := RunFolder.inherited():
        folder.report_watched_failure(verdict, ends_job=ends_job)


def has_last_verdict() -> bool:
    """Whether `hangless run` is ending the ranks over a verdict. What they do then is no further fault."""
    folder = RunFolder.inherited()
    return folder is not None and folder.requested_end() is not None


def claim_printing(message: str) -> bool:
    """Whether a monitor should print this verdict: `hangless run` has not, and then will not."""
    folder = RunFolder.inherited()
    return folder is None or folder.claim_printing(message)
