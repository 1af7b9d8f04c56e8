"""Turns the paths given to `explain` into the files of one job.

Here a file is *ours* if it is a report or a ledger. Those are read at once, since they name their job.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hangless.cli._terminal import error_text
from hangless.cli.explain._files import Ledger, read_file
from hangless.cli.explain._source import STANDARD_INPUT, FileKind, NotOurFileError, Source
from hangless.record._folders import JOB_NAME
from hangless.record._layout import UnreadableError
from hangless.record._report import Report
from hangless.telemetry._files import is_event_file

# Files found in a folder are skipped in silence if we cannot read them, unless they have one of these names.
_OUR_NAMES = re.compile(r"rank-\d+\.ledger|report\.json")
# How many past calls are read from each ledger.
_DEFAULT_HISTORY = 512
# How many levels of folders are searched for dumps and logs. Torchrun's logs lie in run/attempt/rank/.
_MAX_DEPTH = 4
# Ends the search of a folder that holds far more than a job's files, such as a data set.
_MAX_FILES = 2**17


@dataclass
class JobFiles:
    """The reports and ledgers of one job, by path, and when the newest of them was written."""

    name: str
    written_at: float = 0.0
    reports: dict[str, Report] = field(default_factory=dict)
    ledgers: dict[str, Ledger] = field(default_factory=dict)


@dataclass
class SearchResult:
    """Everything that the given paths lead to."""

    job: JobFiles | None = None
    """The newest job that used hangless."""
    other_jobs: int = 0
    sources: list[Source] = field(default_factory=list)
    """The files that are neither reports nor ledgers. Only their first bytes have been read."""
    unopened: dict[str, str] = field(default_factory=dict)
    """The files that could not be opened, each with the reason, or with "" if that is in `problems` already.

    One of them may turn out to be a rank's dump, and is reported then.
    """
    problems: list[str] = field(default_factory=list)
    """Warnings for the user. If nothing is usable, they become the error."""
    last_errors: list[str] = field(default_factory=list)
    """Lines to add to that error: what the logs do hold, if they show no failure that we know."""
    folders: list[Path] = field(default_factory=list)
    """The folders among the given paths that hold no report and no ledger."""


def find_job(paths: Sequence[Path], history: int = _DEFAULT_HISTORY) -> SearchResult:
    """Search the paths, and choose the newest job among the reports and ledgers found."""
    search = _Search(history)
    for path in dict.fromkeys(paths):
        try:
            search.add(path)
        except OSError as error:
            search.add_problem(path, error)
    found = search.found
    if search.jobs:
        found.job = max(search.jobs.values(), key=lambda job: _start_time_key(job.name, job.written_at))
        found.other_jobs = len((search.jobs.keys() | search.unread_jobs) - {found.job.name})
    return found


def _start_time_key(name: str, written_at: float) -> tuple[str, float]:
    """A key that sorts jobs from oldest to newest.

    A job's name begins with its start time, which survives copying. A file's own time does not, and is used
    only for other names and to break ties.
    """
    if JOB_NAME.fullmatch(name):
        return name.rpartition("-")[0], written_at
    return time.strftime("%Y%m%d-%H%M%S", time.localtime(written_at)), written_at


class _Search:
    """The state of one search. Each file is examined once, however many of the paths lead to it."""

    def __init__(self, history: int) -> None:
        self.jobs: dict[str, JobFiles] = {}
        self.unread_jobs: set[str] = set()
        self.found = SearchResult()
        self._history = history
        self._is_ours: dict[Path, bool] = {}

    def add_problem(self, path: Path, error: Exception) -> None:
        name = "standard input" if path == STANDARD_INPUT else path
        self.found.problems.append(f"{name}: {error_text(error)}")

    def add(self, path: Path) -> None:
        """Add a file, or search a folder until something is found.

        The order is: the folder's own files, then the newest job in a folder directly below it, then
        everything below it.
        """
        if path == STANDARD_INPUT or not path.is_dir():
            self._add_file(path, explicit=True)
            return
        known = len(self.found.sources)
        if self._add_files_in(path):
            return
        has_dumps = any(source.kind is FileKind.DUMP for source in self.found.sources[known:])
        if not has_dumps:
            if self._add_newest_below(path):
                return
            self._add_all_below(path)
        self.found.folders.append(path)

    def _add_file(self, path: Path, *, explicit: bool) -> bool:
        """Add a file unless it is known already. Return whether it is ours, readable or not."""
        if path not in self._is_ours:
            self._is_ours[path] = self._examine(path, explicit)
        return self._is_ours[path]

    def _examine(self, path: Path, explicit: bool) -> bool:
        """Read a file of ours into its job, and keep any other as a source. Return whether it is ours."""
        ours = bool(_OUR_NAMES.fullmatch(path.name))
        if is_event_file(path):  # Read as a log, it would mix the errors of many jobs.
            if explicit:
                self.found.problems.append(f"{path}: these are events, which hangless offenders reads")
            return False
        try:
            source = Source(path, explicit=explicit)
            if source.kind not in (FileKind.REPORT, FileKind.LEDGER):
                if ours and source.kind is not FileKind.DUMP and not explicit:
                    raise NotOurFileError("neither a hangless report nor a ledger")
                self.found.sources.append(source)
                return False
            ours = True
            content = read_file(source, self._history)
        except (OSError, UnreadableError) as error:
            if ours or explicit:
                self.add_problem(path, error)
            self.found.unopened[str(path)] = "" if ours or explicit else error_text(error)
            return ours
        job = self.jobs.setdefault(content.job, JobFiles(content.job))
        job.written_at = max(job.written_at, source.written_at)
        if isinstance(content, Ledger):
            job.ledgers[source.name] = content
        else:
            job.reports[source.name] = content
        return True

    def _add_files_in(self, folder: Path) -> bool:
        """Add the files directly in a folder. Return whether any is ours."""
        files = [path for path in sorted(folder.iterdir()) if not os.path.isdir(path)]
        # A file named "-" in the current folder must not be taken for standard input.
        files = [path.absolute() if path == STANDARD_INPUT else path for path in files]
        ours = [self._add_file(path, explicit=False) for path in files]  # A list, so that all are added.
        return any(ours)

    def _add_newest_below(self, root: Path) -> bool:
        """Add sub-folders, newest first, until one holds a file of ours. Older jobs are only counted."""
        dated = []
        for folder in root.iterdir():
            with contextlib.suppress(OSError):
                if folder.is_dir():
                    dated.append((_start_time_key(folder.name, folder.stat().st_mtime), folder))
        folders = [folder for _, folder in sorted(dated, reverse=True)]
        for place, folder in enumerate(folders):
            try:
                if self._add_files_in(folder):
                    self.unread_jobs.update(
                        older.name for older in folders[place + 1 :] if _looks_like_a_job(older)
                    )
                    return True
            except OSError as error:
                if JOB_NAME.fullmatch(folder.name):
                    self.add_problem(folder, error)
        return False

    def _add_all_below(self, root: Path) -> None:
        """Add every file below `root`, within the limits, except those in hidden folders."""
        for folder, below, _ in os.walk(root):
            is_deepest = len(Path(folder).relative_to(root).parts) >= _MAX_DEPTH
            below[:] = [] if is_deepest else sorted(name for name in below if not name.startswith("."))
            if len(self._is_ours) > _MAX_FILES:
                self.found.problems.append(f"{root}: more than {_MAX_FILES} files; the rest were not read")
                return
            with contextlib.suppress(OSError):
                self._add_files_in(Path(folder))


def _looks_like_a_job(folder: Path) -> bool:
    try:
        return any(_OUR_NAMES.fullmatch(path.name) for path in folder.iterdir())
    except OSError:
        return False
