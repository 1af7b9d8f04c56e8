"""Turns the paths given to `explain` into the files of one job."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hangless.cli._files import ForeignError, Ledger, read_file
from hangless.cli._terminal import CommandError
from hangless.record._folders import JOB_NAME
from hangless.record._layout import UnreadableError
from hangless.record._report import Report

# In a folder, other people's files are passed over in silence, but these should have been readable.
_OUR_NAMES = re.compile(r"rank-\d+\.ledger|report\.json")


@dataclass
class JobFiles:
    name: str
    written_at: float = 0.0
    reports: dict[Path, Report] = field(default_factory=dict)
    ledgers: dict[Path, Ledger] = field(default_factory=dict)


@dataclass(frozen=True)
class Found:
    job: JobFiles
    other_jobs: int
    problems: list[str]


def find_job(paths: Sequence[Path]) -> Found:
    """The newest job that the paths lead to."""
    search = _Search()
    for path in dict.fromkeys(paths):
        try:
            search.add(path)
        except OSError as error:
            search.note(path, error)
    if not search.jobs:
        raise CommandError("\n".join(search.problems))
    newest = max(search.jobs.values(), key=lambda job: _age_key(job.name, job.written_at))
    others = (search.jobs.keys() | search.unread_jobs) - {newest.name}
    return Found(newest, len(others), search.problems)


def _age_key(name: str, written_at: float) -> tuple[str, float]:
    """A job's name begins with its start time, which survives copying as a file's own time does not."""
    if JOB_NAME.fullmatch(name):
        return name.rpartition("-")[0], written_at
    return time.strftime("%Y%m%d-%H%M%S", time.localtime(written_at)), written_at


class _Search:
    def __init__(self) -> None:
        self.jobs: dict[str, JobFiles] = {}
        self.unread_jobs: set[str] = set()
        self.problems: list[str] = []

    def note(self, path: Path, error: Exception) -> None:
        self.problems.append(f"{path}: {getattr(error, 'strerror', None) or error}")

    def add(self, path: Path) -> None:
        if not path.is_dir():
            self._add_file(path, asked_for=True)
        elif not self._add_files_in(path) and not self._add_newest_below(path):
            self.problems.append(
                f"{path}: no hangless report or ledger in this folder or those directly below it "
                "(a job that ends cleanly leaves none)"
            )

    def _add_file(self, path: Path, *, asked_for: bool) -> bool:
        """Returns whether the file is ours, readable or not."""
        try:
            found, written_at = read_file(path), path.stat().st_mtime
        except (OSError, UnreadableError) as error:
            ours = not isinstance(error, OSError | ForeignError) or bool(_OUR_NAMES.fullmatch(path.name))
            if ours or asked_for:
                self.note(path, error)
            return ours
        job = self.jobs.setdefault(found.job, JobFiles(found.job))
        job.written_at = max(job.written_at, written_at)
        if isinstance(found, Ledger):
            job.ledgers[path] = found
        else:
            job.reports[path] = found
        return True

    def _add_files_in(self, folder: Path) -> bool:
        ours = [self._add_file(path, asked_for=False) for path in sorted(folder.iterdir())]
        return any(ours)

    def _add_newest_below(self, root: Path) -> bool:
        dated = []
        for folder in root.iterdir():
            with contextlib.suppress(OSError):
                if folder.is_dir():
                    dated.append((_age_key(folder.name, folder.stat().st_mtime), folder))
        folders = [folder for _, folder in sorted(dated, reverse=True)]
        for place, folder in enumerate(folders):
            try:
                if self._add_files_in(folder):
                    self.unread_jobs.update(f.name for f in folders[place + 1 :] if _looks_like_a_job(f))
                    return True
            except OSError as error:
                if JOB_NAME.fullmatch(folder.name):
                    self.note(folder, error)
        return False


def _looks_like_a_job(folder: Path) -> bool:
    try:
        return any(_OUR_NAMES.fullmatch(path.name) for path in folder.iterdir())
    except OSError:
        return False
