"""Follows one Flight Recorder: its counters all the time, and its entries when they are needed."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from hangless.compat._recorder import Recorder
from hangless.importers.flight_recorder._format import Entry, decode_dump

# Calls that nobody is seen to wait for are read only so rarely that this takes this share of the time.
_MAX_SHARE_FOR_UNAWAITED = 0.002
_MIN_UNAWAITED_STALL = 2.0


class Counters(NamedTuple):
    """The numbers of a group's last calls. They show only movement: sends and receives count too."""

    enqueued: int
    started: int
    completed: int

    @property
    def are_settled(self) -> bool:
        """Whether the last call has ended. An earlier one may not have, on Gloo."""
        return self.enqueued == self.completed


class _Status(msgspec.Struct):
    last_enqueued_collective: int = -1
    last_started_collective: int = -1
    last_completed_collective: int = -1


class _Dump(msgspec.Struct):
    pg_status: dict[int, _Status]
    entries: list[Entry] = []


_decode = msgspec.json.Decoder(_Dump, strict=False).decode


def _counters_in(dump: _Dump) -> dict[int, Counters]:
    return {id: Counters(*msgspec.structs.astuple(status)) for id, status in dump.pg_status.items()}


def next_group_id(recorder: Recorder) -> int:
    """A number that no earlier group has reached. Their entries stay, and may have a new group's name."""
    return max(_decode(recorder.counters()).pg_status, default=-1) + 1


@dataclass
class _Clock:
    """For how long a group's counters have stood still. Time in which the rank was suspended is left out."""

    still_for: float = 0.0
    stuck_for: float = 0.0
    """Since a call last ended. Later calls may have been issued meanwhile."""
    read_at: float = 0.0
    """The value of `stuck_for` at the last reading of the entries."""


class RecorderReader:
    """What is known of one recorder. Groups are known by torch's `pg_id`, which differs between ranks."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.counters: dict[int, Counters] = {}
        self.counters_at_reading: dict[int, Counters] = {}
        self.changed_at = 0
        """When the counters were last seen to differ, in nanoseconds. All calls that have ended, had then."""
        self.counting_cost = 0.0
        self.reading_cost = 0.0
        """The processor time that the last look at the counters took, and the last at the entries."""
        self._clocks: dict[int, _Clock] = defaultdict(_Clock)

    @property
    def is_current(self) -> bool:
        """Whether no call has begun or ended since the entries were read."""
        return self.counters == self.counters_at_reading

    def count(self, elapsed: float) -> bool:
        """Reads the counters. Returns whether any has changed."""
        began = time.thread_time()
        counters = _counters_in(_decode(self.recorder.counters()))
        self.counting_cost = time.thread_time() - began
        return self._advance(counters, elapsed)

    def _advance(self, counters: dict[int, Counters], elapsed: float) -> bool:
        before, self.counters = self.counters, counters
        for id, now in counters.items():
            clock = self._clocks[id]
            clock.still_for = clock.still_for + elapsed if now == before.get(id) else 0.0
            if id in before and now.completed == before[id].completed:
                clock.stuck_for += elapsed
            else:
                clock.stuck_for = 0.0
                clock.read_at = 0.0
        if counters != before:
            self.changed_at = time.monotonic_ns()
        return counters != before

    def read(self) -> list[Entry]:
        """Reads all entries, oldest first."""
        began = time.thread_time()
        dump = _decode(self.recorder.entries())
        self.reading_cost = time.thread_time() - began
        # Torch takes the counters first, so the entries are at least as new as they are.
        self.counters_at_reading = _counters_in(dump)
        self._advance(self.counters_at_reading, 0.0)
        for clock in self._clocks.values():
            clock.read_at = clock.stuck_for
        return dump.entries

    def read_with_lines(self) -> list[Entry]:
        """Reads at least the entries of the unfinished calls, with their stacks."""
        return decode_dump(self.recorder.entries_with_lines()).entries or []

    def stuck_for(self, id: int) -> float:
        return self._clocks[id].stuck_for

    def has_unread_standstill(self, seconds: float) -> bool:
        """Whether some group has changed since the last reading, and has then stood still this long."""
        return any(
            self._clocks[id].still_for >= seconds and now != self.counters_at_reading.get(id)
            for id, now in self.counters.items()
        )

    def time_to_standstill(self, seconds: float) -> float:
        """How soon the next group that has stopped moving will have stood still this long."""
        still_for = (self._clocks[id].still_for for id in self.counters)
        return min((seconds - each for each in still_for if 0 < each < seconds), default=math.inf)

    def is_due(self, stall: float, *, has_pending: bool) -> bool:
        """Whether to read the entries even if no thread is seen to wait. A call is slow after `stall`.

        While a call is pending they are read at doubling intervals, in case no counter shows its end.
        """
        long_stall = max(_MIN_UNAWAITED_STALL, self.reading_cost / _MAX_SHARE_FOR_UNAWAITED)
        if not self.recorder.is_on_streams:  # There, a stream waits and no thread does.
            stall = long_stall
        if self.recorder.is_older_nccl:
            least = stall if has_pending else long_stall
            if any(clock.stuck_for >= max(least, 2 * clock.read_at) for clock in self._clocks.values()):
                return True
        for id, now in self.counters.items():
            clock = self._clocks[id]
            is_unread = clock.still_for >= stall and now != self.counters_at_reading.get(id)
            if not now.are_settled and (is_unread or clock.stuck_for >= max(stall, 2 * clock.read_at)):
                return True
        return False
