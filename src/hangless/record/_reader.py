"""Reads a ledger into a snapshot, while its rank runs or long after.

The rank goes on writing through its mapping, and the reader takes no lock. So it relies on checksums to skip
what is half written, and on the order of the loads in `LedgerReader._read`. It copies with `pread`, which
comes up short on a truncated file where a mapping would raise SIGBUS.
"""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record._layout import UnreadableError
from hangless.record._snapshot import (
    CUDA_PART,
    POINT_TO_POINT,
    REDUCTIONS,
    Arguments,
    Departure,
    Grace,
    Membership,
    Operation,
    RankSnapshot,
    Signal,
    Site,
    State,
)

_NANOSECOND = 1e-9
_STATES = {layout.PENDING: State.PENDING, layout.DONE: State.DONE, layout.FAILED: State.FAILED}
_NOT_ZERO = re.compile(rb"[^\0]")
_NOTE_CHUNK_BYTES = 2**20  # Far more than any one note.
_MAX_GRACES = 256
"""Beyond this many, the oldest grace that has ended is forgotten. A job may have one in every step."""
_MAX_READ_ATTEMPTS = 3
"""After this many, a ring that keeps changing is taken as it is. So busy a rank is not stuck anyway."""
_decode_note = msgspec.msgpack.Decoder(notes.Note).decode


class Header(NamedTuple):
    """A ledger's header. Times are in nanoseconds; `_layout` explains the words that Python writes."""

    magic: bytes
    version: int
    capacity: int
    """The number of records in the ring."""
    heartbeat_at: int
    notes_end: int
    phase: int
    dump_signal: int
    watchdog_thread: int
    notes_lost: int
    changed_at: int
    stalled_at: int
    """When the engine last saw a call that had waited long enough to deserve the monitor's attention."""
    unrecorded: int


def read_header(fd: int) -> Header:
    """Raises UnreadableError unless the file is a ledger of this version."""
    data = os.pread(fd, layout.HEADER.size, 0)
    if len(data) < layout.HEADER.size or not data.startswith(layout.MAGIC):
        raise UnreadableError("not a hangless ledger")
    header = Header(*layout.HEADER.unpack(data))
    if header.version != layout.VERSION:
        raise UnreadableError(f"a ledger of format version {header.version}, which needs a newer hangless")
    return header


def _column(ring: bytes, offset: int) -> bytes:
    """The byte at this offset of every record."""
    return ring[offset :: layout.RECORD_BYTES]


def _slots_with(ring: bytes, offset: int) -> list[int]:
    """The positions in the ring of the records whose byte at this offset is not zero."""
    return [found.start() for found in _NOT_ZERO.finditer(_column(ring, offset))]


def _by_id(ring: bytes, slots: Iterable[int]) -> list[int]:
    """The slots, ordered by the id of their call, which is a record's first word."""
    ids = memoryview(ring).cast("Q")[:: layout.RECORD_BYTES // 8]
    return sorted(slots, key=ids.__getitem__)


class LedgerReader:
    """Follows one rank's ledger.

    Each note is read once and remembered, while the ring is copied anew for every snapshot. Groups are known
    by the index that the rank gave them.
    """

    def __init__(self, fd: int) -> None:
        """Takes over `fd`, unless it raises."""
        self.fd = fd
        header = read_header(fd)
        self._ring_bytes = header.capacity * layout.RECORD_BYTES
        self._notes_read = layout.HEADER_BYTES + self._ring_bytes
        self._sites: dict[int, Site] = {}
        self._groups: dict[int, Membership] = {}
        self._arguments: dict[int, Arguments] = {}
        self._errors: dict[int, notes.Broken] = {}
        self._spans_hosts = False
        self._graces: dict[int, Grace] = {}
        self._signal: Signal | None = None
        # A rank lets go of a group's records as it leaves, but the last digest is still to be compared.
        # These hold the CUDA parts that it has just left, and the last collective saved from each.
        self._just_left: list[int] = []
        self._last_collectives: dict[int, Operation] = {}
        self.has_gpus = False
        self.left: Departure | None = None
        new_notes = self._new_notes(header)
        identity = next(new_notes, None)
        if not isinstance(identity, notes.Identity):
            raise UnreadableError("a ledger that is cut off before it says whose it is")
        self.identity = identity
        self._apply(new_notes)

    def close(self) -> None:
        os.close(self.fd)

    def header(self) -> Header:
        return read_header(self.fd)

    def groups(self) -> Iterable[Membership]:
        """The rank's groups, as of the last reading."""
        return self._groups.values()

    def forget_groups(self, keys: set[str]) -> None:
        """Leaves these groups, and their calls, out of all later snapshots."""
        self._groups = {index: group for index, group in self._groups.items() if group.key not in keys}
        self._last_collectives = {
            index: call for index, call in self._last_collectives.items() if index in self._groups
        }

    def _read(self) -> tuple[Header, bytes]:
        """Copies the header and the ring, and applies the new notes."""
        for _ in range(_MAX_READ_ATTEMPTS):
            # This one only serves to notice a change during the copy.
            before = self.header()
            ring = os.pread(self.fd, self._ring_bytes, layout.HEADER_BYTES)
            # After the ring. The rank stores `changed_at` before it issues, matches, waits for or
            # finishes a call, so the copy shows none of these later than this header says.
            # The proof of a deadlock rests on that.
            header = self.header()
            if (header.changed_at, header.notes_end) == (before.changed_at, before.notes_end):
                break
        # The notes come last: a site or group is noted before any record that refers to it.
        self._apply(self._new_notes(header))
        ring = ring[: len(ring) - len(ring) % layout.RECORD_BYTES]  # The file may be cut off.
        while self._just_left:
            self._keep_last_collective(ring, self._just_left.pop())
        return header, ring

    def digests(self) -> dict[str, dict[int, int]]:
        """By group and `seq`, the digests of the finished CUDA collectives kept for comparing."""
        _, ring = self._read()
        states = _column(ring, layout.STATE_OFFSET)
        flags = _column(ring, layout.FLAGS_OFFSET)
        held = _slots_with(ring, layout.HOLDS_OFFSET)
        slots = (slot for slot in held if states[slot] == layout.DONE and flags[slot] & layout.ON_STREAM)
        digests: dict[str, dict[int, int]] = {}
        for group, call in (*self._in_slots(ring, slots), *self._last_collectives.items()):
            if self._groups[group].verdict is None and call.kind not in POINT_TO_POINT:
                digests.setdefault(call.group, {})[call.seq] = call.tag
        return digests

    def snapshot(self, history: int = 0) -> RankSnapshot:
        """The rank's state, with the calls whose records it holds and up to `history` of its latest calls."""
        header, ring = self._read()
        operations = self._operations(ring, min(history, self.identity.buffer_size))
        self._update_counters(operations)
        return RankSnapshot(
            rank=self.identity.rank,
            host=self.identity.host,
            pid=self.identity.pid,
            changed_at=header.changed_at * _NANOSECOND,
            heartbeat_at=header.heartbeat_at * _NANOSECOND,
            groups=tuple(self._groups.values()),
            operations=tuple(operation for _, operation in operations),
            unrecorded=header.unrecorded + header.notes_lost,
            graces=tuple(self._graces.values()),
            signal=self._signal,
            left=self.left,
            spans_hosts=self._spans_hosts,
        )

    def _new_notes(self, header: Header) -> Iterator[notes.Note]:
        """The notes after those already read, up to the first that is not whole."""
        while self._notes_read < header.notes_end:
            start = self._notes_read
            data = os.pread(self.fd, min(header.notes_end - start, _NOTE_CHUNK_BYTES), start)
            offset = 0
            while offset + layout.NOTE_PREFIX.size < len(data):
                length, checksum = layout.NOTE_PREFIX.unpack_from(data, offset)
                offset += layout.NOTE_PREFIX.size
                body = data[offset : offset + length]
                if not body or zlib.crc32(body) != checksum:
                    break  # Half written, or cut by the end of this chunk.
                offset += length
                self._notes_read = start + offset
                with contextlib.suppress(msgspec.DecodeError):  # A newer release may write other notes.
                    yield _decode_note(body)
            if self._notes_read == start:
                return  # Half written: complete next time, or never.

    def _apply(self, new_notes: Iterable[notes.Note]) -> None:
        """Updates what is remembered of the rank with these notes."""
        for note in new_notes:
            match note:
                case notes.NewSite(index, site):
                    self._sites[index] = site
                case notes.Joined(group, membership):
                    self._groups[group] = membership
                    self.has_gpus |= membership.key.endswith(CUDA_PART)
                case notes.Described(operation, arguments):
                    self._arguments[operation] = arguments
                case notes.Broken(operation):
                    self._errors[operation] = note
                case notes.SpansHosts():
                    self._spans_hosts = True
                case notes.Aborted(group, abort):
                    self._amend(group, abort=abort)
                case notes.Failed(group, verdict, at, issued, completed):
                    self._amend(group, verdict=verdict, failed_at=at, issued=issued, completed=completed)
                case notes.LeftGroup(group, departure, issued, completed):
                    self._amend(group, left=departure, issued=issued, completed=completed)
                    if issued > 0 and group in self._groups and self._groups[group].key.endswith(CUDA_PART):
                        self._just_left.append(group)
                case notes.Shrunk(group, members):
                    self._amend(group, shrunk_to=members)
                case notes.LeftJob(departure):
                    self.left = departure
                case notes.Signalled(signal):
                    self._signal = signal
                case notes.Graced(index, grace):
                    self._graces[index] = grace
                    if len(self._graces) > _MAX_GRACES:
                        ended = (index for index, old in self._graces.items() if old.ended_at is not None)
                        self._graces.pop(next(ended, -1), None)

    def _amend(self, group: int, **changes: object) -> None:
        if group in self._groups:
            self._groups[group] = replace(self._groups[group], **changes)

    def _operations(self, ring: bytes, history: int) -> list[tuple[int, Operation]]:
        """The calls for a snapshot, ordered by id, each after its group's index."""
        slots = set(_slots_with(ring, layout.HOLDS_OFFSET))
        if history:
            slots.update(_by_id(ring, _slots_with(ring, layout.STATE_OFFSET))[-history:])
        found = {pair[1].id: pair for pair in (*self._last_collectives.items(), *self._in_slots(ring, slots))}
        return [found[id] for id in sorted(found)]

    def _keep_last_collective(self, ring: bytes, group: int) -> None:
        """Saves the group's last finished collective, before the rank overwrites its record."""
        groups = memoryview(ring).cast("I")[layout.GROUP_OFFSET // 4 :: layout.RECORD_BYTES // 4]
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
        if not is_whole or group not in self._groups:
            return None
        has_not_started = flags & (layout.ON_STREAM | layout.STARTED) == layout.ON_STREAM
        members = self._groups[group].members
        try:
            operation = Operation(
                id=id,
                group=self._groups[group].key,
                seq=seq,
                kind=layout.KINDS[kind],
                state=_STATES[state],
                site=self._sites.get(site),
                dtype=layout.DTYPES[dtype],
                count=count,
                itemsize=itemsize or 1,
                reduce_op=layout.REDUCE_OPS[reduce_op] if layout.KINDS[kind] in REDUCTIONS else "",
                peer=None if peer == layout.NO_PEER else members[peer],
                tag=tag,
                signature=signature,
                arguments=self._arguments.get(id),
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
            )
        except LookupError:  # Damaged, or being written: the rank clears the state first and sets it last.
            return None
        if broken := self._errors.get(id):
            operation = replace(operation, error=broken.error, error_at=broken.at)
        return group, operation

    def _update_counters(self, operations: list[tuple[int, Operation]]) -> None:
        """Brings each open group's `issued` and `completed` up to date. Its collectives finish in order."""
        newest: dict[int, int] = {}
        unfinished: dict[int, int] = {}
        for group, operation in operations:
            if operation.kind not in POINT_TO_POINT:
                newest[group] = operation.seq
                if operation.state is not State.DONE:
                    unfinished.setdefault(group, operation.seq)
        for group, seq in newest.items():
            known = self._groups[group]
            issued = max(known.issued, seq)
            completed = max(known.completed, unfinished.get(group, seq + 1) - 1)
            is_open = known.left is None and known.verdict is None  # Otherwise its note has the counts.
            if is_open and (issued, completed) != (known.issued, known.completed):
                self._amend(group, issued=issued, completed=completed)


def open_ledger(path: str | os.PathLike[str]) -> LedgerReader:
    """Raises OSError or UnreadableError."""
    # Without O_NONBLOCK, a named pipe at this path would block the open for ever.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return LedgerReader(fd)
    except BaseException:
        os.close(fd)
        raise
