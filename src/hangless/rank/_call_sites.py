"""Finds the line behind each call, and gives it a number for the ledger.

Each frame that is looked at costs time. So an ordinary call looks no further than the first frame outside the
runtime, even if that is a trainer's. Should the call then fail to finish, a trace adds the user's line.
"""

from __future__ import annotations

import itertools
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Collection
from functools import partial
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from hangless._native import users_frame
from hangless.record._frames import API_FILES, is_library, is_runtime, make_frame, sanitize
from hangless.record._notes import NewSite
from hangless.record._snapshot import Site
from hangless.record._writer import LedgerWriter

# The role of a file. `_native.users_frame` walks outward to the first frame whose role is 0, and ORs together
# the roles that it passes. If there is no such frame, it takes the innermost one of the highest role.
_CALLER = 0
_OTHER = 1
_API = 2
_TORCH = 4

_Key = tuple[str, int, int]
"""A file, a line, and the roles passed on the way there."""


class CallSite(NamedTuple):
    """The line that made a call.

    The native module reads `number` and `hash` by their positions, so they must stay the first two fields.
    """

    number: int
    """By which the ledger's records refer to the site."""
    hash: int
    """Equal on all ranks for the same line; 0 if torch made the call."""
    from_python: bool
    """A function of torch.distributed made the call, so no C++ code will get its Work."""
    site: Site


class _FileRoles(dict[str, int]):
    """The role of each file, worked out when the file is first seen."""

    def __init__(self, role_of: Callable[[str], int]) -> None:
        self._role_of = role_of

    def __missing__(self, file: str) -> int:
        return self.setdefault(file, self._role_of(file))


def _role_in_runtime(libraries: tuple[str, ...], file: str) -> int:
    if not is_runtime(file, libraries):
        return _CALLER
    if file.endswith(API_FILES):
        return _API
    is_compiled = file.startswith("<eval") or "/torchinductor_" in file
    return _TORCH if is_compiled or file.startswith(tuple(torch.__path__)) else _OTHER


class NearestSites:
    """Finds the first line outside the runtime. Each is written to the ledger once."""

    def __init__(self, ledger: LedgerWriter) -> None:
        self._ledger = ledger
        self._libraries = ledger.identity.libraries
        self.next_number = itertools.count(1).__next__
        self.roles = _FileRoles(partial(_role_in_runtime, self._libraries))
        self.by_line: dict[_Key, CallSite] = {}
        """Native code reads it too."""

    def here(self, skip: int = 1) -> CallSite:
        """The line on this thread's stack.

        `skip` frames are known to be ours. That saves time, since Python must first build each
        frame that is looked at.
        """
        try:
            frame = sys._getframe(skip)
        except ValueError:  # Called from C++, on a thread of its own.
            frame = sys._getframe(1)  # Not this frame: it would hold itself, and so the call's tensors.
        frame, key = users_frame(frame, self.roles)
        # If two threads add the same line, both use the first.
        return self.by_line.get(key) or self.by_line.setdefault(key, self.add(frame, key))

    def add(self, frame: FrameType, key: _Key, user: FrameType | None = None) -> CallSite:
        """Writes a new site to the ledger. `user` is the user's frame, if `frame` is a library's."""
        file, line, passed = key
        by_torch = self.roles[file] != _CALLER or bool(passed & _TORCH)
        nearest = make_frame(file, max(line, 0), frame.f_code.co_name, self._libraries)
        if user:
            code = user.f_code
            site = Site(
                sanitize(code.co_filename, 300),
                user.f_lineno or 0,
                sanitize(code.co_name),
                by_torch,
                via=nearest,
            )
        else:
            site = Site(nearest.file, nearest.line, nearest.function, by_torch, nearest.library)
        # Without the folders, which may differ between ranks that run the same code.
        lines = [(os.path.basename(each.file), each.line) for each in (site, nearest)]
        # It has 31 bits and is never 0, which stands for "not compared".
        digest = zlib.crc32(ascii(lines).encode()) >> 1 | 1
        call_site = CallSite(self.next_number(), 0 if by_torch else digest, bool(passed & _API), site)
        # Before anyone has the number, so that no record can refer to a site that the ledger lacks.
        self._ledger.note(NewSite(call_site.number, site))
        return call_site


class CallSites:
    """Finds the user's own line, however deep in a library the call is made.

    It serves rare events, such as creating a group, and calls whose lines the `call_sites` option compares.
    """

    def __init__(self, ledger: LedgerWriter) -> None:
        self.nearest = NearestSites(ledger)
        self._ledger = ledger
        libraries = ledger.identity.libraries
        self._roles = _FileRoles(lambda file: _OTHER if is_library(file, libraries) else _CALLER)
        self._by_lines: dict[tuple[_Key, str, int], CallSite] = {}
        ledger.on_sites_dropped = self._forget

    def _forget(self, numbers: Collection[int]) -> None:
        """The ledger has dropped these sites. One that is used again gets a new number and note."""
        tables: tuple[dict[Any, CallSite], ...] = self.nearest.by_line, self._by_lines
        for table in tables:
            for key, call_site in list(table.items()):
                if call_site.number in numbers:
                    table.pop(key, None)

    def number_of(self, site: Site) -> int:
        """Writes a site that is on no live stack to the ledger, and returns its number."""
        number = self.nearest.next_number()
        self._ledger.note(NewSite(number, site))
        return number

    def number_of_traceback(self, trace: TracebackType) -> int:
        """The number of the line at which an exception was raised. Its frames may have gone on since."""
        walk = list(traceback.walk_tb(trace))
        lines = {
            (sanitize(frame.f_code.co_filename, 300), frame.f_code.co_name): line for frame, line in walk
        }
        site = self.of(walk[-1][0]).site
        via = site.via and replace(
            site.via, line=lines.get((site.via.file, site.via.function), site.via.line)
        )
        return self.number_of(replace(site, line=lines.get((site.file, site.function), site.line), via=via))

    def here(self, skip: int = 1) -> CallSite:
        """Like `NearestSites.here`. All frames are looked at, so `skip` makes no difference."""
        return self.of(sys._getframe(1))

    def of(self, innermost: FrameType) -> CallSite:
        """The line on the stack of any thread, given by its innermost frame."""
        frame, key = users_frame(innermost, self.nearest.roles)
        user, (file, line, _) = users_frame(frame, self._roles)
        lines = key, file, line
        if known := self._by_lines.get(lines):
            return known
        is_beneath_user = user is not frame and self._roles[file] == _CALLER
        return self._by_lines.setdefault(
            lines, self.nearest.add(frame, key, user if is_beneath_user else None)
        )
