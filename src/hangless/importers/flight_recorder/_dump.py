"""Reduces one rank's dump to its counters, its latest calls and those that did not finish.

A *transfer* is a send or a receive. A *batch* is a set of calls that torch has coalesced. The recorder writes
an entry for each of them, and then one that ends the batch.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from functools import lru_cache

import msgspec
from msgspec import Struct

from hangless.importers import _calls as calls
from hangless.importers.flight_recorder._format import Entry, RawDump, RawFrame, Tensors, decode_dump
from hangless.record._frames import sanitize
from hangless.record._layout import UnreadableError
from hangless.record._snapshot import POINT_TO_POINT, Frame, Kind, Operation, State

_RECENT_CALLS = 64  # How many of a rank's latest calls are kept, and how many unfinished calls of each group.
# How many calls of each group are kept at its end, and on each side of its first unfinished one.
_CONTEXT_CALLS = 12
_MAX_GROUPS = 4096  # A dump with more groups is refused.
# Matches names such as "nccl:all_reduce" and "nccl:send 0->1".
_PROFILING_NAME = re.compile(r"(?:(\w+):)?(\S*)(?: (\d{1,9})(?:->|<-)(\d{1,9}))?")
_ENDS_OF_BATCHES = ("coalesced", "ALLGATHER_coalesced", "REDUCE_SCATTER_coalesced")


class Group(Struct):
    """One process group, as one rank's dump shows it."""

    name: str
    description: str
    ranks: str
    """The members as a JSON list; "[]" where the dump does not say."""
    issued: int = 0  # The number of this rank's latest collective in the group.
    outcomes_known: bool = True
    """Before torch 2.16, Gloo marks a call that failed just as one that succeeded."""
    # How many sends and receives there were with each peer. Here and in `Dump.operations`, a peer is a rank
    # within the group.
    transfers: dict[int, tuple[int, int]] = {}


class Dump(Struct):
    """What is kept of one rank's dump. A reader process sends it back as MessagePack."""

    groups: dict[str, Group]
    operations: list[Operation]
    # The ids of calls of an unknown kind. They are stored as barriers, since `UNNAMED` is not a `Kind` and
    # could not be decoded.
    unnamed: list[int]
    member_lists: list[str]  # The members of every group in `pg_config`, used or not, as JSON lists.
    own_group_ranks: dict[str, int]  # This rank's rank within each group where it sent or received.
    frames: tuple[Frame, ...]  # The stack of the oldest unfinished call, or else of the last call.
    wrapped: bool  # Whether the recorder's ring buffer has overwritten the oldest entries.
    recording: bool  # False if the recorder seems to have been turned off.


def summarise(data: bytes) -> Dump:
    """Decode a dump and keep what a verdict needs. Raises UnreadableError or MemoryError."""
    raw = decode_dump(data)
    try:
        return _Summariser(raw).dump()
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UnreadableError(f"a damaged dump ({str(error)[:200]})") from None


@lru_cache(maxsize=4096)
def _parse_name(profiling_name: str) -> tuple[str, Kind | None, int | None, int | None]:
    """Split an entry's name into backend, kind, this rank and the peer.

    The kind is None for the end of a batch. The ranks are within the group, and only a transfer has them.
    """
    found = _PROFILING_NAME.match(profiling_name)
    assert found
    backend, name, own, peer = found.groups()
    kind = None if name in _ENDS_OF_BATCHES else calls.kind_of(name)
    return backend or "", kind, int(own) if own else None, int(peer) if peer else None


class _Summariser:
    """Builds the `Dump` of one decoded dump."""

    def __init__(self, raw: RawDump) -> None:
        self._raw = raw
        self._entries = raw.entries or []
        self._member_lists = {
            name: sanitize(str(config.ranks), 2**24).replace(" ", "")
            for name, config in (raw.pg_config or {}).items()
        }
        self._groups: dict[str, Group] = {}
        self._group_ranks: dict[str, int] = {}
        # The entries to keep, by index: each with its group's key and whether it finished.
        self._kept: dict[int, tuple[str, bool]] = {}

    def dump(self) -> Dump:
        by_group: dict[tuple[tuple[str, str] | str, str], list[int]] = {}
        for index, entry in enumerate(self._entries):
            by_group.setdefault((entry.process_group, _parse_name(entry.profiling_name)[0]), []).append(index)
        if max(len(by_group), len(self._member_lists)) > _MAX_GROUPS:
            raise UnreadableError(f"more groups on one rank than the limit of {_MAX_GROUPS}")
        for (names, backend), indices in by_group.items():
            name, description = (names, "") if isinstance(names, str) else names
            self._add_group(name, description, backend, indices)
        kept = sorted(self._kept)
        unfinished = (index for index in kept if not self._kept[index][1])
        shown = next(unfinished, kept[-1] if kept else None)
        return Dump(
            groups=self._groups,
            operations=[self._operation(index) for index in kept],
            unnamed=[i + 1 for i in kept if _parse_name(self._entries[i].profiling_name)[1] is calls.UNNAMED],
            member_lists=list(dict.fromkeys(self._member_lists.values())),
            own_group_ranks=self._group_ranks,
            frames=() if shown is None else _frames(self._entries[shown]),
            wrapped=bool(self._entries) and self._entries[0].record_id > 0,
            recording=bool(self._entries or self._raw.pg_status),
        )

    def _add_group(self, name: str, description: str, backend: str, indices: list[int]) -> None:
        """Add the group whose entries are at `indices`, and choose which of them to keep."""
        ranks = self._member_lists.get(name, "[]")
        # Groups that were split from one parent can share a name, and so can a group's two backends.
        key = f"{sanitize(name)}/{backend}/{calls.digest(ranks):x}"
        group = Group(sanitize(name), sanitize(description), ranks)
        self._groups[key] = group
        ordered = self._outcomes(key, backend, indices)
        unfinished = [position for position, (_, done) in enumerate(ordered) if not done]
        first = unfinished[0] if unfinished else len(ordered)
        kept = ordered[max(0, first - _CONTEXT_CALLS) : first + _CONTEXT_CALLS] + ordered[-_CONTEXT_CALLS:]
        kept += [ordered[position] for position in unfinished[:_RECENT_CALLS]]
        recent = len(self._entries) - _RECENT_CALLS
        kept += [pair for pair in ordered[-_RECENT_CALLS:] if pair[0] >= recent]
        self._kept.update((index, (key, done)) for index, done in kept)
        # The releases whose Gloo records outcomes also list its groups by name.
        group.outcomes_known = backend != "gloo" or name in self._member_lists

    def _outcomes(self, key: str, backend: str, indices: list[int]) -> list[tuple[int, bool]]:
        """The index of each call of a group, and whether it finished. This also fills in the group's
        counters.

        It goes backwards, because a later entry can show that an earlier call has finished.
        """
        group = self._groups[key]
        is_gloo = backend == "gloo"
        found: list[tuple[int, bool]] = []
        transfers: Counter[tuple[int, Kind]] = Counter()
        batch_end: Entry | None = None
        last_seq = None
        later_call_done = False
        for index in reversed(indices):
            entry = self._entries[index]
            _, kind, own, peer = _parse_name(entry.profiling_name)
            seq = entry.collective_seq_id or entry.seq_id
            done = entry.state == "completed" or (is_gloo and entry.retired)
            if kind is None:
                batch_end = entry
                continue
            # The calls of a batch have no state of their own: the entry that ends it has.
            if (
                batch_end
                and not (done or entry.retired)
                and seq == (batch_end.collective_seq_id or batch_end.seq_id)
            ):
                done = batch_end.state == "completed"
            else:
                batch_end = None
            if kind in POINT_TO_POINT:
                if own is not None and peer is not None:
                    self._group_ranks[key] = own
                    transfers[peer, kind] += 1
            else:
                # A stream runs in order, so a call is done if a later one is. That matters for calls
                # that a CUDA graph captured, which are never marked.
                done = done or (later_call_done and not is_gloo)
                later_call_done = done
                if seq == last_seq and _parse_name(self._entries[found[-1][0]].profiling_name)[1] is kind:
                    found.pop()  # The first call of a batch stands for it.
                last_seq = seq
                group.issued = max(group.issued, seq)
            found.append((index, done))
        group.transfers = {p: (transfers[p, Kind.SEND], transfers[p, Kind.RECV]) for p, _ in transfers}
        return found[::-1]

    def _operation(self, index: int) -> Operation:
        """Translate one kept entry. Only now are its sizes, dtypes and frames validated."""
        entry = self._entries[index]
        key, done = self._kept[index]
        _, kind, _, peer = _parse_name(entry.profiling_name)
        if kind is None or kind is calls.UNNAMED:
            kind = Kind.BARRIER
        tensors = msgspec.convert(entry, Tensors, from_attributes=True, strict=False)
        inputs = _count_elements(tensors.input_sizes)
        outputs = _count_elements(tensors.output_sizes)
        takes_output = kind in (Kind.RECV, Kind.SCATTER, Kind.REDUCE_SCATTER) or not tensors.input_sizes
        count = outputs if takes_output and tensors.output_sizes else inputs
        name = next(iter(tensors.input_dtypes or tensors.output_dtypes), "")
        dtype, itemsize = calls.dtype_of(name)
        if kind is Kind.BARRIER:
            dtype = ""
            count = 0
        elif not name and (tensors.input_sizes or tensors.output_sizes):
            dtype = "numel"  # The dump has sizes but no dtypes.
        # The pieces of a list may be uneven; then only their total must agree.
        total = {Kind.ALL_GATHER: outputs * itemsize, Kind.REDUCE_SCATTER: inputs}.get(kind)
        return Operation(
            id=index + 1,
            group=key,
            seq=entry.p2p_seq_id if kind in POINT_TO_POINT else entry.collective_seq_id or entry.seq_id,
            kind=kind,
            state=State.DONE if done else State.PENDING,
            site=calls.site_of(_frames(entry)),
            dtype=dtype,
            count=count,
            itemsize=itemsize,
            peer=peer if kind in POINT_TO_POINT else None,
            signature=0 if total is None else calls.digest(total),
            offered=outputs if kind is Kind.ALL_TO_ALL else 0,
            issued_at=entry.time_created_ns / 1e9,
            finished_at=(entry.time_discovered_completed_ns or 0) / 1e9 if done else 0.0,
            timeout=max(0, entry.timeout_ms) / 1e3,
            waiters=0 if done else 1,
        )


def _count_elements(sizes: list[list[int]]) -> int:
    """The elements in tensors of these shapes, capped so that the count of bytes fits 64 bits."""
    return min(abs(sum(map(math.prod, sizes))), 2**56)


def _frames(entry: Entry) -> tuple[Frame, ...]:
    """The entry's stack, outermost first."""
    innermost_first = msgspec.convert(entry.frames or (), list[RawFrame])[: calls.MAX_STACK_DEPTH]
    return tuple(map(_frame, reversed(innermost_first)))


@lru_cache(maxsize=4096)
def _frame(raw: RawFrame) -> Frame:
    return calls.make_frame(raw.filename, raw.line, raw.name)
