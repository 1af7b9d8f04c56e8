"""Lets the fork server import torch while pytest does, which saves a run the time of one import."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from hangless.testing.processes._preload import preload

_LIKELY_NEEDED = (
    "hangless.testing.pool._worker",
    "hangless.testing.pytest_support._rank",
    "hangless.c10d._api",
)
_USES_RANKS = re.compile(rb"mark\.ranks\b|\bRanksTestCase\b")


class _TorchImportWatcher:
    """Finds no module. Waiting for the import gives the server the variables that were set for it."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch":
            from hangless.testing.processes._forks import fork_server

            preload(*_LIKELY_NEEDED)
            fork_server()


@contextlib.contextmanager
def head_start(test_file: Path) -> Iterator[None]:
    """Starts the server if this file has multi-rank tests and is about to import torch anyway."""
    watcher = _TorchImportWatcher()
    with contextlib.suppress(OSError):  # Pytest will report it.
        if "torch" not in sys.modules and _USES_RANKS.search(test_file.read_bytes()):
            sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(watcher)
