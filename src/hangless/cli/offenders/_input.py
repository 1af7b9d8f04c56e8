"""Turns the paths given to `offenders` into events, one at a time, and notes what could not be read."""

from __future__ import annotations

import contextlib
import fnmatch
import gzip
import io
import json
import os
import stat
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import cast

from hangless.cli._terminal import CommandError, error_text
from hangless.diagnosis._text import clean, plural
from hangless.record._events import Event
from hangless.record._folders import JOB_NAME, chosen_root, default_root, local_root
from hangless.record._layout import UnreadableError
from hangless.record._versions import NewerFormatError
from hangless.telemetry._reading import scan_events

_STANDARD_INPUT = "-"
# The files that are read in a folder. The last star is for what logrotate adds, such as ".2.gz".
_EVENT_FILES = "events-*.jsonl*"
# A longer line is read in pieces, so that a file with no line ends cannot exhaust the memory.
_MAX_LINE_LENGTH = 8 * 2**20
_MAX_SHOWN_PATH = 1000
_MAX_SHOWN_WARNINGS = 20


class EventInput:
    """The events that some paths lead to. With no paths, those in the roots that jobs write to."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.count = 0
        """How many events have been read."""
        self.warnings: list[str] = []
        self._paths = paths
        self._has_failed = False
        self._seen: set[tuple[int, int]] = set()

    def events(self) -> Iterator[Event]:
        """Raises CommandError if a path is missing, or if there was input and none of it could be read."""
        missing = [f"{_shown(path)}: no such file or folder" for path in self._paths if _is_missing(path)]
        if missing:
            raise CommandError("\n".join(abridge(missing)))
        for path in dict.fromkeys(self._paths or self._roots()):
            is_folder = path != _STANDARD_INPUT and os.path.isdir(path)
            for file in self._search(path) if is_folder else [path]:
                yield from self._read(file)
        if self._has_failed and not self.count:
            raise CommandError("\n".join(abridge(self.warnings)))

    def _warn(self, path: str, text: str) -> None:
        self.warnings.append(f"{_shown(path)}: {text}")

    def _fail(self, path: str, text: str) -> None:
        self._warn(path, text)
        self._has_failed = True

    def _roots(self) -> Iterator[str]:
        """The roots that exist. A job makes its root only when it needs one."""
        chosen = os.getenv("HANGLESS_DIR")
        private = (default_root(), local_root())
        for root in dict.fromkeys([chosen_root(chosen), local_root()]):
            try:
                owner = (root.lstat() if root in private else root.stat()).st_uid
            except FileNotFoundError:
                if root not in private:
                    self._warn(str(root), "HANGLESS_DIR names this folder, which does not exist yet")
            except OSError as error:
                self._fail(str(root), error_text(error))
            else:
                # Anyone can put a folder of that name into the temporary directory.
                if root in private and owner != os.getuid():
                    self._warn(str(root), "not read, since it belongs to someone else")
                else:
                    yield str(root)

    def _search(self, top: str) -> list[str]:
        """The event files in a folder and below it, without the empty ones."""
        named = []
        problems = len(self.warnings)
        walk = os.walk(top, onerror=lambda error: self._fail(error.filename, error_text(error)))
        for folder, subfolders, names in walk:
            # A job's own folder holds no events, and is closed to other users.
            subfolders[:] = sorted(name for name in subfolders if not JOB_NAME.fullmatch(name))
            named += [os.path.join(folder, name) for name in sorted(fnmatch.filter(names, _EVENT_FILES))]
        if self._paths and not named and len(self.warnings) == problems:
            self._warn(top, f"no file in this folder is named like {_EVENT_FILES}; give others by name")
        return [path for path in named if self._is_worth_opening(path)]

    def _is_worth_opening(self, path: str) -> bool:
        try:
            status = os.stat(path)
        except OSError as error:
            self._fail(path, error_text(error))
            return False
        return stat.S_ISREG(status.st_mode) and status.st_size > 0  # Opening a named pipe would block.

    def _read(self, path: str) -> Iterator[Event]:
        """The events of one file, which gets one warning at most."""
        count_before = self.count
        damage = _Damage()
        try:
            if not self._is_new(path):
                return
            for number, found in scan_events(_lines(path)):
                if isinstance(found, Event):
                    self.count += 1
                    yield found
                else:
                    damage.add(number, found)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self._fail(path, f"a gzip file that is cut off or damaged ({error})")
        except (OSError, UnicodeError) as error:
            self._fail(path, error_text(error))
        else:
            if problem := damage.describe(has_events=self.count > count_before):
                self._fail(path, problem)

    def _is_new(self, path: str) -> bool:
        """Whether no other path has led to this file."""
        if path == _STANDARD_INPUT:
            return True
        status = os.stat(path)
        identity = (status.st_dev, status.st_ino)
        is_new = identity not in self._seen
        self._seen.add(identity)
        return is_new


class _Damage:
    """The lines of one file that are no events."""

    def __init__(self) -> None:
        self._count = 0
        self._example = ""
        self._is_newer = False

    def add(self, number: int, error: UnreadableError) -> None:
        self._count += 1
        is_newer = isinstance(error, NewerFormatError)
        if not self._example or (is_newer and not self._is_newer):  # For that one, the user has a remedy.
            self._example = f"line {number} is {clean(str(error), 300)}"
            self._is_newer = is_newer

    def describe(self, *, has_events: bool) -> str | None:
        if has_events or self._is_newer:
            return f"skipped {plural(self._count, 'line')}: {self._example}" if self._count else None
        return f"holds no events as JSON, plain or gzipped: {self._example or 'it is empty'}"


def abridge(warnings: list[str]) -> list[str]:
    """The first of the warnings. A folder that many users share can give one for each of their files."""
    more = len(warnings) - _MAX_SHOWN_WARNINGS
    return [*warnings[:_MAX_SHOWN_WARNINGS], f"and {more} more"] if more > 1 else warnings


def _lines(path: str) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        if path != _STANDARD_INPUT:
            file = stack.enter_context(open(path, "rb"))
        elif sys.stdin is None:
            raise OSError("it is closed")
        else:
            file = stack.enter_context(open(sys.stdin.fileno(), "rb", closefd=False))
        # Of gzip's two magic bytes, a pipe may show only the first as yet.
        if file.peek(1).startswith(b"\x1f"):
            file = cast(io.BufferedReader, stack.enter_context(gzip.GzipFile(fileobj=file)))
        text = stack.enter_context(io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "replace"))
        while line := text.readline(_MAX_LINE_LENGTH):
            yield line


def _is_missing(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return path != _STANDARD_INPUT and isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _shown(path: str) -> str:
    return "standard input" if path == _STANDARD_INPUT else clean(path, _MAX_SHOWN_PATH) or '""'
