"""Compares the ranks' digests of finished CUDA calls, since mismatched calls may finish without an error.

A digest is a hash of all the CUDA calls that a rank has made in a group, up to a sequence number. A rank
keeps the records of a few finished calls for their digests, and these are called checkpoints. A few bits of
a digest stand for the dtypes of the calls that only copy, in which a difference gets only a warning.

The comparison is cheap, and only raises a suspicion. The verdict comes from a diagnosis of the whole job,
like any other.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from hangless.monitor.local._observer import Observer
from hangless.monitor.net._messages import Digests
from hangless.record._agreement import differ_only_in_dtypes
from hangless.record._snapshot import POINT_TO_POINT, RankSnapshot, State

# Just under two of the loop's idle sleeps, so that every second turn compares.
_COMPARE_INTERVAL = 0.45
# How many digests of a group are kept when its table is pruned. It grows to twice this in between.
_KEPT_DIGESTS = 32
# Digests of dtypes that differ once do so for good, and a healthy job may have such a difference. So they
# make a group disputed again only after this long, and then at doubling intervals.
_MIN_DTYPE_DISPUTE_INTERVAL = 10.0


class DigestTable:
    """The recent digests of each group. Ranks reach the same call at different times, so they are kept."""

    def __init__(self) -> None:
        self._known: Digests = {}
        self._dtype_disputes: dict[str, tuple[float, float]] = {}  # The first and the last, by group.

    def add(self, digests: Digests) -> set[str]:
        """Records digests, and returns the groups in which one differs from what was recorded before."""
        disputed = set()
        for key, reported in digests.items():
            known = self._known.setdefault(key, {})
            if reported.items() <= known.items():
                continue
            if len(known) > 2 * _KEPT_DIGESTS:
                # Keep the newest, and older ones that are still being reported.
                kept = [*list(known)[-_KEPT_DIGESTS:], *(known.keys() & reported.keys())]
                known = {seq: known[seq] for seq in kept}
                self._known[key] = known
            for seq, digest in reported.items():
                first = known.setdefault(seq, digest)
                if first != digest and (
                    not differ_only_in_dtypes(first, digest) or self._dispute_dtypes(key)
                ):
                    disputed.add(key)
        return disputed

    def _dispute_dtypes(self, key: str) -> bool:
        """Notes a dispute over the group's dtypes if one is due, and returns whether it was."""
        now = time.monotonic()
        first, last = self._dtype_disputes.get(key, (now, None))
        is_due = last is None or now - last > _MIN_DTYPE_DISPUTE_INTERVAL + (last - first)
        if is_due:
            self._dtype_disputes[key] = first, now
        return is_due

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._known.pop(key, None)
            self._dtype_disputes.pop(key, None)


class DigestComparer:
    """Reads and compares the digests of this host's ranks."""

    def __init__(self, observer: Observer) -> None:
        self.furthest: Digests = {}
        """For each group, the digests of the rank that has come furthest."""
        self._observer = observer
        self._table = DigestTable()
        self._by_rank: dict[int, Digests] = {}
        self._version_read: dict[int, tuple[int, int]] = {}  # To skip a ledger that has not changed.
        self._compared_at = -math.inf

    def compare(self, min_interval: float = _COMPARE_INTERVAL) -> set[str]:
        """Returns the groups in which ranks have newly been seen to differ.

        It does nothing if the last comparison was less than `min_interval` ago.
        """
        now = time.monotonic()
        disputed: set[str] = set()
        if now < self._compared_at + min_interval:
            return disputed
        self._compared_at = now
        has_read = False
        for rank, process in self._observer.ranks.items():
            if not (process.ledger and process.ledger.has_gpus):
                continue
            header = process.ledger.header()
            version = header.changed_at, header.notes_end
            if self._version_read.get(rank) != version:
                self._version_read[rank] = version
                has_read = True
                before = self._by_rank.get(rank, {})
                self._by_rank[rank] = process.ledger.digests()
                disputed |= self._table.add(changed_digests(before, self._by_rank[rank]))
        if has_read:
            self._update_furthest()
        return disputed

    def _update_furthest(self) -> None:
        groups = [group for digests in self._by_rank.values() for group in digests.items()]
        groups.sort(key=lambda group: max(group[1]))  # In the dict, the last entry for a key wins.
        before, self.furthest = self.furthest, dict(groups)
        self._table.forget(before.keys() - self.furthest.keys())


def changed_digests(before: Mapping[str, dict[int, int]], now: Digests) -> Digests:
    """The part of `now` for the groups whose digests differ from `before`."""
    return {key: digests for key, digests in now.items() if before.get(key) != digests}


def without_checkpoints(rank: RankSnapshot, history: int, disputed: Collection[str]) -> RankSnapshot:
    """Drops all but the last checkpoint of each group that is not disputed, and keeps the history.

    Checkpoints are a dozen records for each group, which would be most of a large job's snapshot.
    """
    checkpoints = [
        call
        for call in rank.operations[: max(0, len(rank.operations) - history)]
        if call.on_stream and call.state is State.DONE and call.kind not in POINT_TO_POINT
    ]
    last = {call.group: call for call in checkpoints}
    dropped = {call.id for call in checkpoints if call is not last[call.group] and call.group not in disputed}
    if not dropped:
        return rank
    return replace(rank, operations=tuple(call for call in rank.operations if call.id not in dropped))
