"""Compares the digests of finished CUDA calls, since mismatched ones may complete without a sign.

This only raises a suspicion, and cheaply. The verdict comes from a look at the whole job, like any other.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from hangless.monitor.local._observer import Observer
from hangless.monitor.net._messages import Digests
from hangless.record._snapshot import POINT_TO_POINT, RankSnapshot, State

_COMPARE_EVERY = 0.45
_REMEMBERED = 32  # Digests of a group; it grows to twice this between two prunings.


class DigestTable:
    """Remembers recent digests, because ranks do not all report the same operation at the same time."""

    def __init__(self) -> None:
        self._known: Digests = {}

    def add(self, digests: Digests) -> set[str]:
        """Returns the groups in which one differs from what was known."""
        disputed = set()
        for key, fresh in digests.items():
            known = self._known.setdefault(key, {})
            if not fresh.items() <= known.items():
                if len(known) > 2 * _REMEMBERED:
                    kept = [*list(known)[-_REMEMBERED:], *(known.keys() & fresh.keys())]
                    known = self._known[key] = {seq: known[seq] for seq in kept}
                if [seq for seq, digest in fresh.items() if known.setdefault(seq, digest) != digest]:
                    disputed.add(key)
        return disputed

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._known.pop(key, None)


class DigestComparer:
    """For the ranks of one host."""

    def __init__(self, observer: Observer) -> None:
        self.furthest: Digests = {}
        """For each group, the digests of the rank that has come furthest."""
        self._observer, self._tally = observer, DigestTable()
        self._read_when: dict[int, tuple[int, int]] = {}
        self._by_rank: dict[int, Digests] = {}
        self._compared_at = -math.inf

    def compare(self, unless_within: float = _COMPARE_EVERY) -> set[str]:
        """Returns the groups in which ranks have newly been seen to differ."""
        now, disputed, has_read = time.monotonic(), set[str](), False
        if now < self._compared_at + unless_within:
            return disputed
        self._compared_at = now
        for rank, watched in self._observer.ranks.items():
            if watched.ledger and watched.ledger.has_gpus:
                header = watched.ledger.header()
                if self._read_when.get(rank) != (moment := (header.changed_at, header.notes_end)):
                    self._read_when[rank], has_read = moment, True
                    before, self._by_rank[rank] = self._by_rank.get(rank, {}), watched.ledger.digests()
                    disputed |= self._tally.add(changes(before, self._by_rank[rank]))
        if has_read:
            groups = [group for digests in self._by_rank.values() for group in digests.items()]
            before, self.furthest = self.furthest, dict(sorted(groups, key=lambda group: max(group[1])))
            self._tally.forget(before.keys() - self.furthest.keys())
        return disputed


def changes(before: Mapping[str, dict[int, int]], now: Digests) -> Digests:
    return {key: digests for key, digests in now.items() if before.get(key) != digests}


def without_checkpoints(rank: RankSnapshot, history: int, disputed: Collection[str]) -> RankSnapshot:
    """They are a dozen records a group, which would be most of a wide job's snapshot."""
    finished = [
        call
        for call in rank.operations[: max(0, len(rank.operations) - history)]
        if call.on_stream and call.state is State.DONE and call.kind not in POINT_TO_POINT
    ]
    last = {call.group: call for call in finished}
    dropped = {call.id for call in finished if call is not last[call.group] and call.group not in disputed}
    if not dropped:
        return rank
    return replace(rank, operations=tuple(call for call in rank.operations if call.id not in dropped))
