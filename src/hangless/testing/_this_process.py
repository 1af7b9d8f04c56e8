"""Lets code that runs in a test find out whether its process is a rank of a pool, without importing torch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from hangless.testing._messages import FaultFired, PlantedFault, Result


class RankWorker(Protocol):
    """What a test's code uses of the worker in a warm rank. The worker's own module imports torch."""

    plants: dict[PlantedFault, Callable[[], None]]

    def send_early_result(self, result: Result, *, may_hang: bool = False) -> None: ...
    def send_fault_fired(self, fired: FaultFired) -> None: ...


_worker: RankWorker | None = None


def register_worker(worker: RankWorker) -> None:
    """Marks this process as a warm rank."""
    global _worker
    _worker = worker


def current_worker() -> RankWorker | None:
    """This process's worker, if it is a warm rank."""
    return _worker


def flush_output() -> None:
    """Flush standard output and error, even if a test has closed or replaced them."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
