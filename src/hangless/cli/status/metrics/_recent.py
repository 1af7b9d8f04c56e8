"""Reads the recent events of this user on this host. They outlive the jobs that they tell of."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from hangless.cli.status._jobs import RunningJob
from hangless.record._events import Event
from hangless.record._folders import chosen_root, default_root, local_root
from hangless.record._versions import NewerFormatError
from hangless.telemetry._files import own_event_files
from hangless.telemetry._reading import read_events

# Older events are left out. The metrics' help and the alert rules say "the last hour".
WINDOW_SECONDS = 3600


def event_roots(jobs: list[RunningJob]) -> list[Path]:
    """The roots that may hold events: the command's own, the default ones, and those of these jobs."""
    roots = [chosen_root(os.getenv("HANGLESS_DIR")), default_root(), local_root()]
    roots += [Path(job.folder).parent for job in jobs if job.folder]
    return list(dict.fromkeys(roots))


def read_recent_events(roots: list[Path], now: float) -> tuple[list[Event], list[str]]:
    """Return the events of the window that ends `now`, each once, and what could not be read."""
    since = now - WINDOW_SECONDS
    paths = []
    problems = []
    for root in roots:
        try:
            paths += own_event_files(root)
        except FileNotFoundError:  # No job has left anything there.
            continue
        except OSError as error:
            problems.append(f"cannot read {root} ({error.strerror})")
    events: dict[str, Event] = {}  # By id, since two roots may be one folder.
    for path in paths:
        try:
            found, newer = _read_file(path, since)
        except FileNotFoundError:  # It has just been pruned or put aside.
            continue
        except OSError as error:
            problems.append(f"cannot read {path} ({error.strerror})")
            continue
        events.update((event.id, event) for event in found if event.time.timestamp() > since)
        if newer:
            problems.append(f"{path} has {newer}")
    return list(events.values()), problems


def _read_file(path: Path, since: float) -> tuple[list[Event], NewerFormatError | None]:
    """The events of a file that was written after `since`, and the error if some need a later release.

    A damaged line is no problem to report: it stays for months, and nothing can be done about it.
    """
    status = path.lstat()
    # In a shared root, anyone can put a file or a pipe under our name.
    if status.st_uid != os.getuid() or not stat.S_ISREG(status.st_mode):
        raise PermissionError(0, "it is no plain file of this user")
    if status.st_mtime < since:
        return [], None
    with path.open("rb") as file:
        reading = read_events(file)
    newer = (error for _, error in reading.problems if isinstance(error, NewerFormatError))
    return reading.events, next(newer, None)
