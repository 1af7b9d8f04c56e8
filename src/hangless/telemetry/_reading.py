"""Reads events back. A line that cannot be read costs that line only."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from hangless.record._events import Event, decode_event
from hangless.record._layout import UnreadableError


class Reading(NamedTuple):
    """What some lines hold."""

    events: list[Event]
    problems: list[tuple[int, UnreadableError]]
    """Each line that is no event: its number, counted from 1, and why."""


def read_events(lines: Iterable[bytes | str]) -> Reading:
    reading = Reading([], [])
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                reading.events.append(decode_event(line))
            except UnreadableError as error:
                reading.problems.append((number, error))
    return reading
