"""What a test's code needs of its own process, whether or not that is a warm rank."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hangless.testing._worker import Worker


def current_worker() -> Worker | None:
    """This process's worker, if it is a rank. Only a rank imports that module, and with it torch."""
    return getattr(sys.modules.get("hangless.testing._worker"), "current", None)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
