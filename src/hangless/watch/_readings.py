"""Reads the recorders' entries, and hands each to the part that it belongs to."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import TracebackType

from hangless.importers.flight_recorder._entries import parse_name
from hangless.importers.flight_recorder._format import Entry
from hangless.record._snapshot import POINT_TO_POINT
from hangless.watch._attribution import LastCall, failed_call
from hangless.watch._errors import PeerError
from hangless.watch._part import Part
from hangless.watch._reader import RecorderReader
from hangless.watch._shared_count import count_apart

# How many finished calls of each group a reading copies, unless it is the last one.
_HISTORY = 128


@dataclass
class Request:
    """A thread's wish for a reading, and what it has to tell."""

    is_last: bool = False
    """All of the recorder's history is wanted."""
    is_from_monitor: bool = False
    wants_lines: bool = False
    thread: str = ""
    error: PeerError | None = None
    """What torch has raised on that thread, for a collective."""
    trace: TracebackType | None = None
    """Where it has raised that."""
    refused_at: int = 0
    """When the backend refused a call of that thread, in nanoseconds on the wall clock."""
    is_served: threading.Event = field(default_factory=threading.Event)


class Readings:
    """What the readings so far have shown beyond the parts' own calls. Only the sampler's thread reads."""

    def __init__(self) -> None:
        self.last_calls: dict[str, LastCall] = {}
        """By the thread's ident."""
        self.has_unwatched_calls = False
        """Whether the last reading showed a pending call in a group that is not watched."""
        self.ended_at = 0.0
        self.under_way_since: float | None = None
        """Other threads look at this, to tell whether a reading is blocked."""

    def read(self, parts: Sequence[Part], readers: Sequence[RecorderReader], requests: list[Request]) -> None:
        """Reads these recorders' entries, and copies them into the ledgers."""
        if any(part.shares_count_with for part in parts):
            readers = list(dict.fromkeys(part.copied.reader for part in parts if part.copied))
        self.under_way_since = time.monotonic()
        try:
            on_streams_first = sorted(readers, key=lambda reader: not reader.recorder.is_on_streams)
            read = {reader: reader.read() for reader in on_streams_first}
        finally:
            self.under_way_since = None
            self.ended_at = time.monotonic()
        owned = [each for reader, entries in read.items() for each in _with_owners(parts, reader, entries)]
        entries_of: dict[Part | None, list[Entry]] = defaultdict(list)
        for part, entry in owned:
            entries_of[part].append(entry)
        for part in parts:
            _count_parts_apart(part, read, entries_of)
        unwatched = entries_of.pop(None, [])
        self.has_unwatched_calls = any(not (each.retired or each.state == "completed") for each in unwatched)
        calls = [each for each in owned if parse_name(each.entry.profiling_name).kind not in POINT_TO_POINT]
        self._note_last_calls(calls)

        failed: dict[Part | None, dict[int, Request]] = defaultdict(dict)
        for request in requests:
            if request.refused_at:
                _leave_out_refused(calls, request)
            elif request.error:
                part, id = failed_call(parts, request.thread, self.last_calls.get(request.thread))
                failed[part][id] = request
        is_last = any(request.is_last for request in requests)
        for part, entries in entries_of.items():
            if part:
                _copy(part, entries, part.context.settings.buffer_size if is_last else _HISTORY, failed[part])

    def _note_last_calls(self, calls: list[LastCall]) -> None:
        for (thread, _), call in {(call.entry.thread_id, call.part): call for call in calls}.items():
            last = self.last_calls.get(thread)
            if last is None or _is_later(call.entry, last.entry):
                self.last_calls[thread] = call


def _is_later(entry: Entry, other: Entry) -> bool:
    """Ids compare only within one recorder, and the wall clock may jump."""
    if parse_name(entry.profiling_name).backend == parse_name(other.profiling_name).backend:
        return entry.record_id >= other.record_id
    return entry.time_created_ns >= other.time_created_ns


def _with_owners(parts: Sequence[Part], reader: RecorderReader, entries: list[Entry]) -> list[LastCall]:
    """Each entry with the newest part that it can belong to, or None."""
    candidates = [(p, p.copied) for p in reversed(parts) if p.copied and p.copied.reader is reader]
    owners = {
        id: next((part for part, copied in candidates if copied.owns(entry)), None)
        for id, entry in {entry.pg_id: entry for entry in entries}.items()
    }
    return [LastCall(owners[entry.pg_id], entry) for entry in entries]


def _count_parts_apart(
    part: Part, read: dict[RecorderReader, list[Entry]], entries_of: dict[Part | None, list[Entry]]
) -> None:
    if part.shares_count_with and part.copied:
        reader = part.copied.reader
        on_gpu = entries_of[part.shares_count_with]
        has_used_gloo = bool(entries_of[part]) or any(each.pg_id in reader.counters for each in on_gpu[:1])
        has_wrapped = any(entry.record_id > 0 for entry in read[reader][:1])
        count_apart(entries_of[part], on_gpu, lacks_some_on_cpu=has_used_gloo and has_wrapped)


def _leave_out_refused(calls: list[LastCall], request: Request) -> None:
    earlier = (each for each in reversed(calls) if each.entry.time_created_ns <= request.refused_at)
    last = next((each for each in earlier if each.entry.thread_id == request.thread), None)
    if last and last.part and last.part.copied and not last.entry.retired:
        with last.part.context.ledger.lock:
            last.part.copied.leave_out(last.entry)


def _copy(part: Part, entries: list[Entry], history: int, failed: dict[int, Request]) -> None:
    """`failed` has the reports of the calls that torch has given up on, by the ids of their entries."""
    with part.context.ledger.lock:  # Or a verdict could end the records while more are added.
        if part.copied is None:
            return
        if part.is_stopped:
            if failed:
                part.copied.end(False)
            return
        part.copied.update(entries, history, failed.keys())
        for id, request in failed.items():
            if (call := part.copied.pending.get(id)) and request.error:
                if request.trace and not call.record.site:
                    call.set_site(part.context.sites.number_of_traceback(request.trace))
                call.fail(request.error)
                part.context.alarm()


def add_lines(parts: Sequence[Part], reader: RecorderReader) -> None:
    """Looks up the lines of this recorder's pending calls, where no thread's stack has shown them."""
    own = [(part, part.copied) for part in parts if part.copied and part.copied.reader is reader]
    if any(copied.lacks_lines for _, copied in own):
        entries = reader.read_with_lines()
        for part, copied in own:
            with part.context.ledger.lock:
                copied.add_lines(entries)
