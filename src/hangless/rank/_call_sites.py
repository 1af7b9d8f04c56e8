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

_USER, _OTHER_LIBRARY, _API, _TORCH = 0, 1, 2, 4
_API_FILES = ("/distributed/distributed_c10d.py", "/distributed/c10d_logger.py")


class CallSite(NamedTuple):
    number: int
    hash: int
    """Equal on all ranks for the same line; 0 if torch made the call."""
    from_python: bool
    """A function of torch.distributed made the call, so no C++ code will get its Work."""
    site: Site


class _FileRoles(dict[str, int]):
    """By file."""

    def __init__(self, libraries: tuple[str, ...]) -> None:
        self._libraries = libraries

    def __missing__(self, file: str) -> int:
        return self.setdefault(file, self._role(file))

    def _role(self, file: str) -> int:
        if not is_library(file, self._libraries):
            return _USER
        if file.endswith(_API_FILES):
            return _API
        return (
            _TORCH
            if file.startswith((*torch.__path__, "<eval")) or "/torchinductor_" in file
            else _OTHER_LIBRARY
        )


class CallSites:
    def __init__(self, ledger: LedgerWriter) -> None:
        self._ledger = ledger
        self.roles = _FileRoles(ledger.identity.libraries)
        self.origins: dict[tuple[str, int, int], CallSite] = {}
        self._numbers = itertools.count(1)

    def here(self, skip: int = 1) -> CallSite:
        """`skip` frames are known to be ours. Each frame that is looked at has to be built first."""
        try:
            frame = sys._getframe(skip)
        except ValueError:  # Called from C++, on a thread of its own.
            frame = sys._getframe()
        frame, key = users_frame(frame, self.roles)
        return self.origins.get(key) or self._add(key, frame.f_code.co_name, bool(self.roles[key[0]]))

    def _add(self, key: tuple[str, int, int], function: str, no_user_code: bool) -> CallSite:
        file, line, passed = key
        by_torch = no_user_code or bool(passed & _TORCH)
        site = Site(sanitize(file), max(line, 0), sanitize(function), by_torch)
        # Without the folder, which may differ between ranks that run the same code.
        digest = zlib.crc32(f"{os.path.basename(site.file)}:{line}".encode()) >> 1 | 1
        call_site = CallSite(next(self._numbers), 0 if by_torch else digest, bool(passed & _API), site)
        self._ledger.note(NewSite(call_site.number, site))
        return self.origins.setdefault(key, call_site)
