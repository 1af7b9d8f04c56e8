"""Reads events back. A line that cannot be read costs that line only."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from hangless.record._events import VERSION, Event, decode_event
from hangless.record._layout import UnreadableError

_DECODER = msgspec.json.Decoder(Event)
# Where an event begins. It cannot match inside a string, where the quotes would be escaped.
_START = re.compile(r'(?=\{\s*"format"\s*:)')
# What may lie between events: white space, the BOM of a file that was appended, and the marks of an array.
_FILLER = " \t\r\n\ufeff[],"
# No indented event is longer, so a file that holds some other object is not kept in memory whole.
_MAX_INDENTED_LINES = 2**18


class Reading(NamedTuple):
    """What some lines hold."""

    events: list[Event]
    problems: list[tuple[int, UnreadableError]]
    """Each line that is no event: its number, counted from 1, and why."""


def read_events(lines: Iterable[bytes | str]) -> Reading:
    reading = Reading([], [])
    for number, found in scan_events(lines):
        if isinstance(found, Event):
            reading.events.append(found)
        else:
            reading.problems.append((number, found))
    return reading


def scan_events(lines: Iterable[bytes | str]) -> Iterator[tuple[int, Event | UnreadableError]]:
    """Each event, or why some text is none, with the number of its first line. Nothing is kept."""
    for number, text in _records(lines):
        found = _decode(text)
        # Files that were joined can leave several events on one line, or a whole one after a cut-off one.
        if isinstance(found, Event) or not _START.search(text, 1):
            yield number, found
        else:
            parts = (part.strip(_FILLER) for part in _START.split(text))
            yield from ((number, _decode(part)) for part in parts if part)


def _records(lines: Iterable[bytes | str]) -> Iterator[tuple[int, str]]:
    """Each line with its number. An object that is indented over several lines, as by jq, is put together."""
    held: list[str] = []
    first = margin = 0
    for number, raw in enumerate(lines, 1):
        line = raw.decode(errors="replace") if isinstance(raw, bytes) else raw
        text = line.strip(_FILLER)
        if not (text or held):
            continue
        indent = len(line) - len(line.lstrip())
        if held:
            is_inside = indent > margin or not text
            if is_inside or text == "}":
                held.append(line)
            if is_inside and len(held) < _MAX_INDENTED_LINES:
                continue
            yield first, "".join(held).strip(_FILLER)
            held = []
            if is_inside or text == "}":
                continue
        if text == "{":
            held = [line]
            first = number
            margin = indent
        else:
            yield number, text
    if held:
        yield first, "".join(held).strip(_FILLER)


def _decode(text: str) -> Event | UnreadableError:
    # This is several times faster than `decode_event`, which is left to judge whatever it does not take.
    try:
        event = _DECODER.decode(text)
        if event.version == VERSION:
            return event
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass
    try:
        return decode_event(text)
    except UnreadableError as error:
        return error
