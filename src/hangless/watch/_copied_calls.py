"""Copies the collectives of one group and backend from the Flight Recorder's entries into the ledger."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from hangless import _native
from hangless.compat._graphs import captures
from hangless.importers._calls import site_of
from hangless.importers.flight_recorder._entries import (
    Outcome,
    frames_of,
    operation_of,
    outcomes,
    parse_name,
    seq_of,
)
from hangless.importers.flight_recorder._format import Entry
from hangless.rank._context import RankContext
from hangless.record import _layout as layout
from hangless.record._snapshot import POINT_TO_POINT, Kind
from hangless.watch._open_call import OpenCall, Record, keep_as_last
from hangless.watch._reader import RecorderReader

_DTYPE_CODES = {name: code for code, name in enumerate(layout.DTYPES)}
# Of more pending calls, only the oldest are copied, and the last. Each is renewed in every round.
_MAX_PENDING = 32
# A call that ends this close to its timeout stays on record for this long, since its error may be on its way.
_TIMEOUT_SLACK_NS = 500_000_000


class RecordedGroup(NamedTuple):
    """What is needed to read one group's entries."""

    name: str
    first_id: int
    """An entry with that name and a lower `pg_id` is an earlier group's."""
    timeout: Callable[[Entry], int]
    """Gives a call's timeout, in nanoseconds."""
    messages: Counter[tuple[int, int]]
    """How many sends and receives the program has issued on NCCL, by kind and peer."""


class CopiedCalls:
    """The copied calls of one group. Only the sampler's thread uses it, and holds the job lock meanwhile."""

    def __init__(
        self, context: RankContext, index: int, reader: RecorderReader, group: RecordedGroup
    ) -> None:
        """The group has this `index` in the ledger."""
        self.reader = reader
        self.issued = 0
        self.completed = 0
        self.pending: dict[int, OpenCall] = {}
        """By the id of its entry, oldest first."""
        self.threads: dict[int, str] = {}
        """By the same ids, the thread that has made each pending call."""
        self._context = context
        self._index = index
        self._group = group
        self._id: int | None = None
        self._created_at = time.monotonic_ns()
        self._copied_up_to = -1
        self._withdrawn: set[int] = set()
        """The ids up to that one which have no record, since their calls may or may not have ended."""
        self._last_waits = deque[tuple[int, int]](maxlen=_MAX_PENDING)
        """The ids of the calls that were withdrawn most recently, each with how long it had waited.

        A call that fails looks finished until torch raises its error. Its new record then keeps that wait.
        """
        self._refused: list[int] = []
        """The ids of the entries that the backend refused. The other ranks may not have made those calls."""
        self._last: dict[int, _native.Entry] = {}
        """The records that stay in the ring: by peer the last send, and under NO_PEER the last collective."""
        self._message_numbers: dict[int, int] = {}
        """By the id of its entry, each message's place among those of its kind and peer."""
        self._captures = captures() if reader.recorder.is_older_nccl else None

    def owns(self, entry: Entry) -> bool:
        return entry.process_group[0] == self._group.name and entry.pg_id >= self._group.first_id

    def leave_out(self, entry: Entry) -> None:
        """Takes back a call that the backend refused, and numbers the later ones without it."""
        if entry.record_id not in self._refused:
            self._refused.append(entry.record_id)
            if call := self.pending.pop(entry.record_id, None):
                call.entry.finish(None)

    def update(self, entries: Sequence[Entry], history: int, failed: Collection[int]) -> None:
        """Brings the records up to date with the group's entries, of which `history` finished ones count.

        `failed` has the ids of the entries whose calls torch has given up on. They count as pending.
        """
        native = self._context.ledger.native
        if native is None or not entries:
            return
        self._id = entries[-1].pg_id
        calls = self._calls_in(entries)
        broken = {*failed, *(id for id, call in self.pending.items() if call.error)}
        unfinished = [e.record_id for e, outcome in calls if not outcome.is_done or e.record_id in broken]
        stays_pending = {*unfinished[:_MAX_PENDING], *unfinished[-1:], *broken}
        for id in self.pending.keys() - stays_pending:
            self._withdraw(id)  # It gets a finished record below.
        recent = {entry.record_id for entry, _ in calls[-max(1, history) :]}.difference(unfinished)
        recent |= self._number_messages([entry for entry, _ in calls]).difference(unfinished)
        # The recorder uses the wall clock, which may have jumped.
        now = time.monotonic_ns()
        offset = now - time.time_ns()
        issued_at = self._created_at
        for entry, outcome in calls:
            id = entry.record_id
            issued_at = max(issued_at + 1, min(int(entry.time_created_ns) + offset, now))
            if id in self.pending:
                self.pending[id].add_flags(self._flags(entry, outcome, id == unfinished[0]))
            elif id in stays_pending:
                self._add_pending(native, entry, outcome, issued_at, is_oldest=id == unfinished[0])
                if id in failed:
                    self.pending[id].waited = max(self.pending[id].waited, dict(self._last_waits).get(id, 0))
            elif id in recent and (id > self._copied_up_to or id in self._withdrawn):
                self._add_finished(native, entry, outcome, issued_at)
        self._withdrawn = set(unfinished) - stays_pending
        self._copied_up_to = entries[-1].record_id
        self.pending = dict(sorted(self.pending.items()))
        self.threads = {e.record_id: e.thread_id for e, _ in calls if e.record_id in self.pending}
        self._count([entry for entry, _ in calls], set(unfinished))

    def _calls_in(self, entries: Sequence[Entry]) -> list[tuple[Entry, Outcome]]:
        """The calls to copy, with what each recorder needs corrected."""
        recorder = self.reader.recorder
        counters = self.reader.counters_at_reading.get(entries[-1].pg_id)
        calls = []
        is_later_call_done = False
        for outcome in reversed(outcomes(entries)):
            entry = entries[outcome.position]
            is_message = parse_name(entry.profiling_name).kind in POINT_TO_POINT
            if entry.record_id in self._refused or (is_message and not recorder.is_on_streams):
                continue  # The wrappers record Gloo's messages.
            is_unmarked = entry.state == "scheduled" and not entry.retired
            if is_unmarked and self._captures and self._captures.were_under_way_at(entry.time_created_ns):
                continue  # It went into a CUDA graph, and will never be marked.
            if recorder.is_hook:
                # A call that has failed is never marked, and a batch is retired without a state.
                is_done = entry.retired or (is_later_call_done and not is_message)
            elif recorder.is_on_streams:
                is_done = False  # The counters may look settled while a call is pending.
            else:
                is_done = counters is not None and counters.completed == entry.op_id  # Retiring comes later.
            is_later_call_done |= entry.state == "completed" and not is_message
            calls.append((entry, outcome._replace(is_done=True) if is_done else outcome))
        return calls[::-1]

    def _number_messages(self, entries: list[Entry]) -> set[int]:
        """Numbers the messages back from the last. Returns the ids of the last send to each peer."""
        counts = Counter(dict(self._group.messages))
        last_sends: dict[int, int] = {}
        self._message_numbers = {}
        for entry in reversed(entries):
            _, kind, _, peer = parse_name(entry.profiling_name)
            if kind and peer is not None:
                key = layout.KINDS.index(kind), peer
                self._message_numbers[entry.record_id] = max(0, counts[key])
                counts[key] -= 1
                if kind is Kind.SEND:
                    last_sends.setdefault(peer, entry.record_id)
        return set(last_sends.values())

    def _seq(self, entry: Entry) -> int:
        return seq_of(entry) - sum(id < entry.record_id for id in self._refused)

    def _count(self, entries: list[Entry], unfinished: set[int]) -> None:
        collectives = [each for each in entries if parse_name(each.profiling_name).kind not in POINT_TO_POINT]
        if collectives:
            self.issued = self._seq(collectives[-1])
            oldest = next((each for each in collectives if each.record_id in unfinished), None)
            self.completed = self._seq(oldest) - 1 if oldest else self.issued

    def _flags(self, entry: Entry, outcome: Outcome, is_oldest: bool) -> int:
        """The flags of a pending call. Unless the recorder knows, the oldest call counts as started."""
        recorder = self.reader.recorder
        if not recorder.is_on_streams:
            return 0
        if recorder.shows_starts:
            has_started = (outcome.batch_end or entry).state == "started"
        else:  # Messages between different pairs of ranks run side by side.
            has_started = is_oldest or parse_name(entry.profiling_name).kind in POINT_TO_POINT
        return layout.ON_STREAM | layout.HAS_FUTURE | (layout.STARTED if has_started else 0)

    def _record(self, entry: Entry, outcome: Outcome, issued_at: int) -> Record:
        call = operation_of(entry, 0, "", False)
        is_message = call.kind in POINT_TO_POINT
        # Only the older NCCL backend shows that a message was launched alone.
        is_alone = is_message and outcome.batch_end is None and not self.reader.recorder.is_hook
        return Record(
            self._index,
            call.seq if is_message else self._seq(entry),
            layout.KINDS.index(call.kind),
            site=0,
            timeout=self._group.timeout(entry),
            dtype=_DTYPE_CODES.get(call.dtype, 0),
            itemsize=call.itemsize,
            elements=call.count,
            peer=layout.NO_PEER if call.peer is None else call.peer,
            tag=int(is_alone),
            signature=self._message_numbers.get(entry.record_id, call.signature),
            flags=layout.ON_STREAM if self.reader.recorder.is_on_streams else 0,
            issued_at=issued_at,
        )

    def _add_pending(
        self, native: _native.Ledger, entry: Entry, outcome: Outcome, issued_at: int, *, is_oldest: bool
    ) -> None:
        flags = self._flags(entry, outcome, is_oldest)
        if self.reader.recorder.has_cheap_lines:
            flags |= layout.LINE_ON_REQUEST
        record = self._record(entry, outcome, issued_at)._replace(flags=flags)
        call = self.pending[entry.record_id] = OpenCall(self._context.ledger, native, record)
        # The second bound holds even if the rank was suspended, or the wall clock has jumped.
        call.waited = min(time.monotonic_ns() - issued_at, int(self.reader.stuck_for(entry.pg_id) * 1e9))
        call.waited = max(0, call.waited)

    def _add_finished(self, native: _native.Ledger, entry: Entry, outcome: Outcome, issued_at: int) -> None:
        record = self._record(entry, outcome, issued_at)
        finished = _native.Entry(native, *record._replace(finished_at=max(issued_at, self.reader.changed_at)))
        if record.kind != layout.RECV:
            keep_as_last(self._last, record.peer, finished)
        finished.finish(True)

    def add_lines(self, entries: Sequence[Entry]) -> None:
        """Gives the pending calls that have no line the one in these entries, which have stacks."""
        by_id = {entry.record_id: entry for entry in entries if entry.record_id in self.pending}
        for id, call in self.pending.items():
            if call.record.flags & layout.LINE_ON_REQUEST:
                site = site_of(frames_of(by_id[id])) if id in by_id else None
                call.set_site(self._context.sites.number_of(site) if site else 0)

    @property
    def lacks_lines(self) -> bool:
        return any(call.record.flags & layout.LINE_ON_REQUEST for call in list(self.pending.values()))

    def renew(self, now: int, elapsed: int) -> None:
        """Records that the pending calls still are."""
        calls = list(self.pending.values())
        recorder = self.reader.recorder
        # Such a recorder shows a call as pending for good if it has failed, even by a mere bad argument.
        may_have_failed = recorder.is_hook and not recorder.is_on_streams
        if may_have_failed and not any(call.is_awaited for call in calls):
            for call in calls:
                call.entry.moved()
            return
        for call in calls:
            call.renew(now, elapsed)

    def withdraw_outdated(self) -> None:
        """Takes the pending records back once a call has ended, since only the entries could say which."""
        if self._id is None or not self.pending:
            return
        then = self.reader.counters_at_reading.get(self._id)
        counters = self.reader.counters.get(self._id)
        if then and counters and then.completed == counters.completed:
            return
        for id, call in list(self.pending.items()):
            has_timed_out = call.waited > call.record.timeout - _TIMEOUT_SLACK_NS
            if not call.error and not (
                has_timed_out and self.reader.stuck_for(self._id) < _TIMEOUT_SLACK_NS / 1e9
            ):
                self._withdraw(id)

    def _withdraw(self, id: int) -> None:
        call = self.pending.pop(id)
        call.entry.finish(None)
        self._withdrawn.add(id)
        self._last_waits.append((id, call.waited))

    def end(self, are_done: bool | None) -> None:
        """Ends all pending records. See `_native.Entry.finish`."""
        while self.pending:
            self.pending.popitem()[1].entry.finish(are_done)
