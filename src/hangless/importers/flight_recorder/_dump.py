"""Reduces one rank's dump to its counters, its latest calls and those that did not finish.

A *transfer* is a send or a receive.
"""

from __future__ import annotations

from collections import Counter

import msgspec
from msgspec import Struct

from hangless.importers import _calls as calls
from hangless.importers.flight_recorder._entries import frames_of, operation_of, outcomes, parse_name, seq_of
from hangless.importers.flight_recorder._format import RawDump, decode_dump
from hangless.record._frames import sanitize
from hangless.record._layout import UnreadableError
from hangless.record._snapshot import POINT_TO_POINT, Frame, Kind, Operation

_RECENT_CALLS = 64  # How many of a rank's latest calls are kept, and how many unfinished calls of each group.
# How many calls of each group are kept at its end, and on each side of its first unfinished one.
_CONTEXT_CALLS = 12
_MAX_GROUPS = 4096  # A dump with more groups is refused.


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
            by_group.setdefault((entry.process_group, parse_name(entry.profiling_name).backend), []).append(
                index
            )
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
            operations=[operation_of(self._entries[index], index + 1, *self._kept[index]) for index in kept],
            unnamed=[
                i + 1 for i in kept if parse_name(self._entries[i].profiling_name).kind is calls.UNNAMED
            ],
            member_lists=list(dict.fromkeys(self._member_lists.values())),
            own_group_ranks=self._group_ranks,
            frames=() if shown is None else frames_of(self._entries[shown]),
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
        ordered = self._outcomes(key, indices)
        unfinished = [position for position, (_, done) in enumerate(ordered) if not done]
        first = unfinished[0] if unfinished else len(ordered)
        kept = ordered[max(0, first - _CONTEXT_CALLS) : first + _CONTEXT_CALLS] + ordered[-_CONTEXT_CALLS:]
        kept += [ordered[position] for position in unfinished[:_RECENT_CALLS]]
        recent = len(self._entries) - _RECENT_CALLS
        kept += [pair for pair in ordered[-_RECENT_CALLS:] if pair[0] >= recent]
        self._kept.update((index, (key, done)) for index, done in kept)
        # The releases whose Gloo records outcomes also list its groups by name.
        group.outcomes_known = backend != "gloo" or name in self._member_lists

    def _outcomes(self, key: str, indices: list[int]) -> list[tuple[int, bool]]:
        """The index of each call of a group, and whether it finished. It fills in the group's counters."""
        group = self._groups[key]
        entries = [self._entries[index] for index in indices]
        found = outcomes(entries)
        transfers: Counter[tuple[int, Kind | None]] = Counter()
        for outcome in found:
            entry = entries[outcome.position]
            _, kind, own, peer = parse_name(entry.profiling_name)
            if kind not in POINT_TO_POINT:
                group.issued = max(group.issued, seq_of(entry))
            elif own is not None and peer is not None:
                self._group_ranks.setdefault(key, own)
                transfers[peer, kind] += 1
        group.transfers = {p: (transfers[p, Kind.SEND], transfers[p, Kind.RECV]) for p, _ in transfers}
        return [(indices[outcome.position], outcome.is_done) for outcome in found]
