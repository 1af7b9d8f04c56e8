"""Keeps signals from cutting short the launcher's last write of a snapshot."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterable, Iterator

from hangless.cli._terminal import print_notice
from hangless.recovery.keeper._disk import DiskWriter

# Those that torchrun turns into an exception, unless it is told otherwise.
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_CHECK_INTERVAL = 0.1


@contextlib.contextmanager
def signals_noted(numbers: Iterable[int] = _SIGNALS) -> Iterator[list[int]]:
    """Inside the block, these signals do not end the launcher, and are only added to the list."""
    heard: list[int] = []
    with contextlib.ExitStack() as restore:
        for number in numbers:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                previous = signal.signal(number, lambda number, _: heard.append(number))
                restore.callback(signal.signal, number, previous)
        yield heard


def await_write(disk: DiskWriter, heard: list[int]) -> None:
    """Waits for the write, since a preemption's SIGTERM may well come now. A second Ctrl-C gives it up."""
    has_said = False
    while disk.is_writing:
        if heard.count(signal.SIGINT) > 1:
            disk.cancel()
            print_notice("the newest snapshot has not been saved")
            return
        if heard and not has_said:
            has_said = True
            print_notice("the newest snapshot is still being saved; to give it up, press Ctrl-C twice")
        disk.pause(_CHECK_INTERVAL)
