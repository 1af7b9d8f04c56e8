"""Reads a ledger into a snapshot, while its rank runs or long after.

The rank goes on writing through its mapping, and the reader takes no lock. So it relies on checksums to skip
what is half written, and on the order of the loads in `LedgerReader._read`. It copies with `pread`, which
comes up short on a truncated file where a mapping would raise SIGBUS.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record._agreement import digest_to_compare
from hangless.record._header import Header as Header
from hangless.record._header import read_header as read_header
from hangless.record._layout import UnreadableError
from hangless.record._noted import Noted
from hangless.record._snapshot import (
    POINT_TO_POINT,
    REDUCTIONS,
    Departure,
    Membership,
    Operation,
    RankSnapshot,
    Stacks,
    State,
)
from hangless.record._traces import with_stacks

_NANOSECOND = 1e-9
_STATES = {layout.PENDING: State.PENDING, layout.DONE: State.DONE, layout.FAILED: State.FAILED}
_NOT_ZERO = re.compile(rb"[^\0]")
# For `bytes.translate`: keeps only the flags for which a call gets a warning.
_WARNING_FLAGS = bytes(flags & (layout.SITES_DIFFER | layout.DTYPES_DIFFER) for flags in range(256))
_MAX_READ_ATTEMPTS = 3
"""After this many, a ring that keeps changing is taken as it is. So busy a rank is not stuck anyway."""
_MAX_NOTE_ATTEMPTS = 16
"""How often the notes are copied if they keep moving. A copy takes far less time than filling a half."""
_WAIT_ELSEWHERE_NS = 0.7e9
"""A wait in another job counts as going on for this long. News of it takes two rounds of the watchdogs."""


def _slots_with(ring: bytes, offset: int) -> list[int]:
    """The positions in the ring of the records whose byte at this offset is not zero."""
    return [found.start() for found in _NOT_ZERO.finditer(ring[offset :: layout.RECORD_BYTES])]


def _by_id(ring: bytes, slots: Iterable[int]) -> list[int]:
    """The slots, ordered by the id of their call, which is a record's first word."""
    return sorted(slots, key=layout.column(ring, 0, "Q").__getitem__)


class LedgerReader:
    """Follows one rank's ledger.

    Each note is read once and remembered, while the ring is copied anew for every snapshot. Groups are known
    by the index that the rank gave them.
    """

    def __init__(self, fd: int) -> None:
        """Takes over `fd`, unless it raises."""
        self.fd = fd
        header = self._last_header = read_header(fd)
        self._is_lost = False
        self._ring_bytes = header.capacity * layout.RECORD_BYTES
        self._noted = Noted()
        self._generation = header.generation
        self._notes_read = header.notes_start
        self._trace: Stacks | None = None
        self._trace_body = b""
        # A rank lets go of a group's records as it leaves, but the last digest is still to be compared.
        # This holds the last collective of each CUDA part that it has left.
        self._last_collectives: dict[int, Operation] = {}
        self._read_notes(header)
        if self._noted.identity is None:
            raise UnreadableError("a ledger that is cut off before it says whose it is")
        self.identity = self._noted.identity

    @property
    def has_gpus(self) -> bool:
        return self._noted.has_gpus

    @property
    def left(self) -> Departure | None:
        """How the rank left the job, as of the last reading."""
        return self._noted.left

    def close(self) -> None:
        os.close(self.fd)

    def header(self) -> Header:
        """The header as it is now. If the file has been lost, it shows a rank that is alive and moving."""
        try:
            self._last_header = read_header(self.fd)
        except (OSError, UnreadableError):
            self._is_lost = True
            now = time.monotonic_ns()
            return self._last_header._replace(heartbeat_at=now, changed_at=now)
        return self._last_header

    def _copy(self, size: int, offset: int) -> bytes:
        """Part of the file; less if that is cut off or lost. A damaged header may claim any size."""
        try:
            size = min(size, os.fstat(self.fd).st_size - offset)
            return os.pread(self.fd, size, offset) if size > 0 else b""
        except OSError:
            self._is_lost = True
            return b""

    def groups(self) -> Iterable[Membership]:
        """The rank's groups, as of the last reading."""
        return self._noted.groups.values()

    def forget_groups(self, keys: set[str]) -> None:
        """Leaves these groups, and their calls, out of all later snapshots."""
        self._noted.forget_groups(keys)

    def _read(self) -> tuple[Header, bytes]:
        """Copies the header and the ring, and applies the new notes."""
        self._is_lost = False
        for _ in range(_MAX_READ_ATTEMPTS):
            # This one only serves to notice a change during the copy.
            before = self.header()
            ring = self._copy(self._ring_bytes, layout.HEADER_BYTES)
            # After the ring. The rank stores `changed_at` before it issues, matches, waits for or
            # finishes a call, so the copy shows none of these later than this header says.
            # The proof of a deadlock rests on that.
            header = self.header()
            if (header.changed_at, header.notes_end) == (before.changed_at, before.notes_end):
                break
        # The notes come last: a site or group is noted before any record that refers to it.
        if not self._read_notes(header):
            header = header._replace(notes_lost=1)
        ring = ring[: len(ring) - len(ring) % layout.RECORD_BYTES]  # The file may be cut off.
        while self._noted.just_left:
            self._keep_last_collective(ring, self._noted.just_left.pop())
        for group in self._last_collectives.keys() - self._noted.groups.keys():
            del self._last_collectives[group]
        return header, ring

    def digests(self) -> dict[str, dict[int, int]]:
        """By group and `seq`, the digests of the finished CUDA collectives kept for comparing."""
        _, ring = self._read()
        states = layout.column(ring, layout.STATE_OFFSET)
        flags = layout.column(ring, layout.FLAGS_OFFSET)
        held = _slots_with(ring, layout.HOLDS_OFFSET)
        slots = (slot for slot in held if states[slot] == layout.DONE and flags[slot] & layout.ON_STREAM)
        digests: dict[str, dict[int, int]] = {}
        for group, call in (*self._in_slots(ring, slots), *self._last_collectives.items()):
            if self._noted.groups[group].verdict is None and call.kind not in POINT_TO_POINT:
                digests.setdefault(call.group, {})[call.seq] = digest_to_compare(call)
        return digests

    def snapshot(self, history: int = 0) -> RankSnapshot:
        """The rank's state, with the calls whose records it holds and up to `history` of its latest calls."""
        before = self.header()  # Before the ring, which then has all that was sampled by its time.
        header, ring = self._read()
        if self._is_lost:  # What is remembered of its groups is out of date, and could get a peer blamed.
            return RankSnapshot(self.identity.rank, self.identity.host, self.identity.pid, has_ledger=False)
        operations = self._operations(ring, min(history, self.identity.buffer_size))
        if header.sampled_at:  # A watched call gets its id only when it is copied.
            operations.sort(key=lambda pair: pair[1].issued_at)
        self._update_counters(operations)
        calls = [call for _, call in operations]
        is_unfinished = any(call.state is not State.DONE for call in calls)
        waited_at = header.waited_elsewhere_at
        snapshot = RankSnapshot(
            rank=self.identity.rank,
            host=self.identity.host,
            pid=self.identity.pid,
            changed_at=header.changed_at * _NANOSECOND,
            heartbeat_at=header.heartbeat_at * _NANOSECOND,
            groups=tuple(self._noted.groups.values()),
            operations=with_stacks(calls, self._read_trace(header) if is_unfinished else None),
            unrecorded=header.unrecorded + header.notes_lost,
            graces=self._noted.graces(),
            signal=self._noted.signal,
            left=self.left,
            spans_hosts=self._noted.spans_hosts,
            links=self._noted.links,
            waits_elsewhere=waited_at > 0 and header.heartbeat_at - waited_at < _WAIT_ELSEWHERE_NS,
            gpus=self._noted.gpus,
            gpu_faults=self._noted.gpu_faults,
        )
        # A computed 0.0 would not count as the default, and be stored for every rank.
        return (
            replace(snapshot, sampled_at=before.sampled_at * _NANOSECOND) if before.sampled_at else snapshot
        )

    def _read_notes(self, header: Header) -> bool:
        """Takes in the new notes, up to the first that is not whole. False if they moved too often."""
        for _ in range(_MAX_NOTE_ATTEMPTS):
            has_moved = header.generation != self._generation
            start = header.notes_start if has_moved else self._notes_read
            if start >= header.notes_end:
                return True
            data = self._copy(header.notes_end - start, start)
            # The rank writes over a generation's notes only after it has gone on to the next.
            after = self.header()
            if after.generation == header.generation:
                new_notes, length = notes.decode_all(data)
                if has_moved:
                    self._noted.begin_again(new_notes)
                else:
                    self._noted.add(new_notes)
                self._generation = header.generation
                self._notes_read = start + length
                return True
            header = after
        return False

    def _read_trace(self, header: Header) -> Stacks | None:
        """The rank's trace, or the one before if it is being replaced."""
        if header.trace_start is not None:
            body = notes.body_at(self._copy(layout.TRACE_BYTES, header.trace_start), 0)
            if body and body != self._trace_body:
                self._trace_body = body
                with contextlib.suppress(msgspec.DecodeError):
                    self._trace = msgspec.msgpack.decode(body, type=Stacks)
        return self._trace

    def _operations(self, ring: bytes, history: int) -> list[tuple[int, Operation]]:
        """The calls for a snapshot, ordered by id, each after its group's index."""
        slots = set(_slots_with(ring, layout.HOLDS_OFFSET))
        # A rank lets go of these as it closes their group, which may be before anyone has warned of them.
        flagged = ring[layout.FLAGS_OFFSET :: layout.RECORD_BYTES].translate(_WARNING_FLAGS)
        slots.update(found.start() for found in _NOT_ZERO.finditer(flagged))
        if history:
            slots.update(_by_id(ring, _slots_with(ring, layout.STATE_OFFSET))[-history:])
        found = {pair[1].id: pair for pair in (*self._last_collectives.items(), *self._in_slots(ring, slots))}
        return [found[id] for id in sorted(found)]

    def _keep_last_collective(self, ring: bytes, group: int) -> None:
        """Saves the group's last finished collective, before the rank overwrites its record."""
        groups = layout.column(ring, layout.GROUP_OFFSET, "I")
        slots = _by_id(ring, (slot for slot, index in enumerate(groups) if index == group))
        for _, call in self._in_slots(ring, reversed(slots)):
            if call.kind not in POINT_TO_POINT and call.state is not State.PENDING:
                self._last_collectives[group] = call
                return

    def _in_slots(self, ring: bytes, slots: Iterable[int]) -> Iterator[tuple[int, Operation]]:
        return filter(None, (self._operation(ring, slot * layout.RECORD_BYTES) for slot in slots))

    def _operation(self, ring: bytes, at: int) -> tuple[int, Operation] | None:
        """The group's index and the call in the record at this offset.

        None if the record is half written, or its group is unknown.
        """
        *words, check = layout.CHECKED_WORDS.unpack_from(ring, at)
        fields = layout.RECORD.unpack_from(ring, at)
        id, seq, count, signature, issued_at, timeout, group, site = fields[:8]
        kind, dtype, reduce_op, itemsize, peer, tag, _, finished_at, blocked_at, waited = fields[8:18]
        offered, matched, waiters, timed_waiters, state, _, flags = fields[18:]
        is_whole = (sum(words) + layout.CHECK_SEED) % 2**64 == check
        if not is_whole or group not in self._noted.groups:
            return None
        has_not_started = flags & (layout.ON_STREAM | layout.STARTED) == layout.ON_STREAM
        view = self._noted.groups[group]
        members = view.members
        try:
            has_reduce_op = layout.KINDS[kind] in REDUCTIONS and not view.watched
            operation = Operation(
                id=id,
                group=view.key,
                seq=seq,
                kind=layout.KINDS[kind],
                state=_STATES[state],
                site=self._noted.sites.get(site),
                dtype=layout.DTYPES[dtype],
                count=count,
                itemsize=itemsize or 1,
                reduce_op=layout.REDUCE_OPS[reduce_op] if has_reduce_op else "",
                peer=None if peer == layout.NO_PEER else members[peer],
                tag=tag,
                signature=signature,
                arguments=self._noted.arguments.get(id),
                issued_at=issued_at * _NANOSECOND,
                finished_at=finished_at * _NANOSECOND,
                blocked_at=blocked_at * _NANOSECOND,
                waited=waited * _NANOSECOND,
                timeout=timeout * _NANOSECOND,
                waiters=waiters,
                timed_waiters=timed_waiters,
                has_future=bool(flags & layout.HAS_FUTURE),
                on_stream=bool(flags & layout.ON_STREAM),
                queued=has_not_started and state == layout.PENDING,
                polled=bool(flags & layout.POLLED),
                matched=None if matched == layout.NO_PEER else members[matched],
                offered=offered,
                mismatch=bool(flags & layout.MISMATCH),
                sites_differ=bool(flags & layout.SITES_DIFFER),
                dtypes_differ=bool(flags & layout.DTYPES_DIFFER),
                line_on_request=bool(flags & layout.LINE_ON_REQUEST),
            )
        except LookupError:  # Damaged, or being written: the rank clears the state first and sets it last.
            return None
        if broken := self._noted.errors.get(id):
            operation = replace(operation, error=broken.error, error_at=broken.at)
        return group, operation

    def _update_counters(self, operations: list[tuple[int, Operation]]) -> None:
        """Brings each open group's `issued` and `completed` up to date. Its collectives finish in order."""
        newest: dict[int, int] = {}
        unfinished: dict[int, int] = {}
        for group, operation in operations:
            if operation.kind not in POINT_TO_POINT:
                newest[group] = max(operation.seq, newest.get(group, 0))
                if operation.state is not State.DONE:
                    unfinished.setdefault(group, operation.seq)
        for group, seq in newest.items():
            known = self._noted.groups[group]
            issued = max(known.issued, seq)
            completed = max(known.completed, unfinished.get(group, seq + 1) - 1)
            is_open = known.left is None and known.verdict is None  # Otherwise its note has the counts.
            if is_open and (issued, completed) != (known.issued, known.completed):
                self._noted.amend(group, issued=issued, completed=completed)


def open_ledger(path: str | os.PathLike[str]) -> LedgerReader:
    """Raises OSError or UnreadableError."""
    # Without O_NONBLOCK, a named pipe at this path would block the open for ever.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return LedgerReader(fd)
    except BaseException:
        os.close(fd)
        raise
