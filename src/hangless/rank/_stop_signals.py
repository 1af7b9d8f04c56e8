"""Keeps the last SIGINT or SIGTERM in a rank's ledger.

The diagnosis excuses a departure only for a signal that came before it. But a Python handler can leave
before the thread that hears signals has run, and the ledger has room for only one signal.
"""

from __future__ import annotations

import time

from msgspec.structs import replace

from hangless.monitor._protocol import STOP_TIMEOUT
from hangless.rank.process._hooks import await_signal_notes
from hangless.record._notes import Signalled
from hangless.record._snapshot import Signal
from hangless.record._writer import LedgerWriter

# A signal that follows another this soon is the same request to stop, as when a launcher passes one on.
_REPEAT_WINDOW = 1.0
# Slurm repeats SIGTERM while a handler saves a checkpoint. Calls that wait for that must not look hung.
_SLURM_REPEAT_WINDOW = 30.0


class StopSignals:
    """The signals that have told this rank to stop, in one job."""

    def __init__(self, ledger: LedgerWriter, *, is_under_slurm: bool) -> None:
        self._is_under_slurm = is_under_slurm
        self._ledger = ledger
        self._last: Signal | None = None
        self._recorded: Signal | None = None
        self._kept_until = 0.0
        self._judged_at = 0.0

    def hear(self, signal: Signal) -> None:
        """Takes a signal from the listener. It takes no lock, since a departure waits for it."""
        last = self._last
        is_soon = last is not None and signal.at < last.at + _SLURM_REPEAT_WINDOW
        is_repeat = self._is_under_slurm and is_soon and self.has_had_sigterm and signal.name == "SIGTERM"
        if signal.at >= self._kept_until and not is_repeat:
            self._last = signal

    def record(self) -> None:
        """Writes the last signal to the ledger, unless it is there."""
        if self._last is self._recorded:
            return
        with self._ledger.lock:
            if signal := self._last:
                self._ledger.note(Signalled(signal))
                self._recorded = signal

    def before_departure(self) -> None:
        """Records the signal that may be the departure's reason, and keeps a repeat from replacing it."""
        await_signal_notes()
        if signal := self._last:
            self._kept_until = signal.at + _REPEAT_WINDOW
            self.record()

    def note_final(self) -> None:
        """Notes that the program does not run on after the last signal."""
        if (signal := self._last) and not signal.is_final:
            self._kept_until = max(self._kept_until, time.monotonic() + STOP_TIMEOUT)
            self._last = replace(signal, is_final=True)

    def note_judged(self) -> None:
        self._judged_at = time.monotonic()

    @property
    def has_had_sigterm(self) -> bool:
        return self._last is not None and self._last.name == "SIGTERM"

    @property
    def awaits_judgement(self) -> bool:
        """Whether SIGTERM has come, and the monitor may yet say that it has judged the job."""
        last = self._last
        is_recent = last is not None and last.at > max(self._judged_at, time.monotonic() - STOP_TIMEOUT)
        return is_recent and self.has_had_sigterm
