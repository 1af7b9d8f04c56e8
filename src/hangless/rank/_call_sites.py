"""Finds the user's line behind each call, and gives it a number for the ledger."""

from __future__ import annotations

import itertools
import os
import sys
import zlib
from typing import NamedTuple

import torch

from hangless._native import users_frame
from hangless.record._frames import is_library, sanitize
from hangless.record._notes import NewSite
from hangless.record._snapshot import Site
from hangless.record._writer import LedgerWriter

# The role of a file. `_native.users_frame` walks outward to the first frame whose role is 0, and ORs
# together the roles that it passes.
_USER = 0
_OTHER_LIBRARY = 1
_API = 2
_TORCH = 4
# The files of torch.distributed's own functions, such as `all_reduce`.
_API_FILES = ("/distributed/distributed_c10d.py", "/distributed/c10d_logger.py")


class CallSite(NamedTuple):
    """The line of the user's code that made a call.

    The native module reads `number` by its position, so that must stay the first field.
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

    def __init__(self, libraries: tuple[str, ...]) -> None:
        self._libraries = libraries

    def __missing__(self, file: str) -> int:
        return self.setdefault(file, self._role(file))

    def _role(self, file: str) -> int:
        if not is_library(file, self._libraries):
            return _USER
        if file.endswith(_API_FILES):
            return _API
        is_compiled = file.startswith("<eval") or "/torchinductor_" in file
        return _TORCH if is_compiled or file.startswith(tuple(torch.__path__)) else _OTHER_LIBRARY


class CallSites:
    """The call sites that one rank has used. Each is written to the ledger once."""

    def __init__(self, ledger: LedgerWriter) -> None:
        self._ledger = ledger
        self.roles = _FileRoles(ledger.identity.libraries)
        self.by_line: dict[tuple[str, int, int], CallSite] = {}
        """By file, line and the roles passed on the way there. The native repeat path reads it too."""
        self._numbers = itertools.count(1)

    def here(self, skip: int = 1) -> CallSite:
        """The user's line on this thread's stack.

        `skip` frames are known to be ours. That saves time, since Python must first build each
        frame that is looked at.
        """
        try:
            frame = sys._getframe(skip)
        except ValueError:  # Called from C++, on a thread of its own.
            frame = sys._getframe()
        frame, key = users_frame(frame, self.roles)
        return self.by_line.get(key) or self._add(key, frame.f_code.co_name)

    def _add(self, key: tuple[str, int, int], function: str) -> CallSite:
        file, line, passed = key
        has_no_user_frame = self.roles[file] != _USER
        by_torch = has_no_user_frame or bool(passed & _TORCH)
        site = Site(sanitize(file), max(line, 0), sanitize(function), by_torch)
        # Without the folder, which may differ between ranks that run the same code.
        # It has 31 bits and is never 0, which stands for "not compared".
        digest = zlib.crc32(f"{os.path.basename(site.file)}:{line}".encode()) >> 1 | 1
        call_site = CallSite(next(self._numbers), 0 if by_torch else digest, bool(passed & _API), site)
        self._ledger.note(NewSite(call_site.number, site))
        # After the note, so that no record can refer to a site that the ledger lacks. If two threads
        # add the same line, both use the first.
        return self.by_line.setdefault(key, call_site)
