"""Turns the paths given to `explain` into the files of one job."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hangless.cli.explain._files import Ledger, read_file
from hangless.cli.explain._source import STANDARD_INPUT, FileKind, NotOurFileError, Source
from hangless.record._folders import JOB_NAME
from hangless.record._layout import UnreadableError
from hangless.record._report import Report

# In a folder, other people's files are passed over in silence, but these should have been readable.
_OUR_NAMES = re.compile(r"rank-\d+\.ledger|report\.json")
_DEFAULT_HISTORY = 512
_MAX_DEPTH = 4  # Torchrun's logs lie in run/attempt/rank/.
_MAX_FILES = 2**17


@dataclass
class JobFiles:
    name: str
    written_at: float = 0.0
    reports: dict[str, Report] = field(default_factory=dict)
    ledgers: dict[str, Ledger] = field(default_factory=dict)


@dataclass
class SearchResult:
    job: JobFiles | None = None
    """The newest that used hangless."""
    other_jobs: int = 0
    sources: list[Source] = field(default_factory=list)
    """All that are neither reports nor ledgers, still unread."""
    unopened: dict[str, str] = field(default_factory=dict)
    """Files in folders that could not be opened, with the reason. One may prove to be a rank's dump."""
    problems: list[str] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    """Those given that hold nothing of ours."""


def find_job(paths: Sequence[Path], history: int = _DEFAULT_HISTORY) -> SearchResult:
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


def error_text(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)


def _start_time_key(name: str, written_at: float) -> tuple[str, float]:
    """A job's name begins with its start time, which survives copying as a file's own time does not."""
    if JOB_NAME.fullmatch(name):
        return name.rpartition("-")[0], written_at
    return time.strftime("%Y%m%d-%H%M%S", time.localtime(written_at)), written_at


class _Search:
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
        """Returns whether the file is ours, readable or not."""
        if path not in self._is_ours:
            self._is_ours[path] = self._examine(path, explicit)
        return self._is_ours[path]

    def _examine(self, path: Path, explicit: bool) -> bool:
        ours = bool(_OUR_NAMES.fullmatch(path.name))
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
        files = [path for path in sorted(folder.iterdir()) if not os.path.isdir(path)]
        # A file named "-" in the current folder must not be taken for standard input.
        files = [path.absolute() if path == STANDARD_INPUT else path for path in files]
        ours = [self._add_file(path, explicit=False) for path in files]  # A list, so that all are added.
        return any(ours)

    def _add_newest_below(self, root: Path) -> bool:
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
