"""Starts the fork server early, so that it imports torch while pytest does. That saves one import's time."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from hangless.testing.processes._preload import preload

# Modules that most pools preload.
_LIKELY_NEEDED = (
    "hangless.testing.pool._worker",
    "hangless.testing.pytest_support._rank",
    "hangless.c10d._api",
)
_USES_RANKS = re.compile(rb"mark\.ranks\b|\bRanksTestCase\b")


class _TorchImportWatcher:
    """An import hook that starts the server when torch is imported. It finds no module itself.

    A test file may set variables for torch before importing it. Waiting for the import gives the server those
    too.
    """

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch":
            from hangless.testing.processes._fork_server import fork_server

            preload(*_LIKELY_NEEDED)
            fork_server()


@contextlib.contextmanager
def head_start(test_file: Path) -> Iterator[None]:
    """Within this block, importing torch starts the server, if `test_file` has multi-rank tests."""
    watcher = _TorchImportWatcher()
    with contextlib.suppress(OSError):  # Pytest will report it.
        if "torch" not in sys.modules and _USES_RANKS.search(test_file.read_bytes()):
            sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(watcher)
