"""Tracks the groups whose past calls must be read although there is no verdict yet.

Mismatched calls on CUDA, or in a watched group, may finish on some ranks, or on all. The evidence is then
only in the ranks' history, which ordinary snapshots leave out.
"""

from __future__ import annotations

import time
from collections.abc import Iterable

from hangless.record._snapshot import POINT_TO_POINT, JobSnapshot, Membership, State

# A suspicion is dropped after this long. That is longer than the diagnosis holds a mismatch back while
# it waits for more ranks to arrive.
_SUSPICION_TIMEOUT = 3.0
# Such a call that has waited this long counts as stalled. Shorter waits are ordinary.
_STALL_TIMEOUT = 0.5


def _is_past(view: Membership, seq: int) -> bool:
    """Whether the rank has finished this collective and gone on, so that only its history has the record."""
    return view.completed > seq or (view.watched and view.issued > view.completed == seq)


class Suspicions:
    """The groups that are suspected of a mismatch. While there are any, snapshots are taken in full."""

    def __init__(self) -> None:
        self._expires_at: dict[str, float] = {}
        # A group's key, the sequence number of its stalled call, and a rank that has gone past that call.
        self._overtaken: set[tuple[str, int, int]] = set()

    @property
    def groups(self) -> frozenset[str]:
        return frozenset(self._expires_at)

    def add(self, keys: Iterable[str]) -> None:
        self._expires_at.update(dict.fromkeys(keys, time.monotonic() + _SUSPICION_TIMEOUT))

    def update(self, job: JobSnapshot) -> None:
        """Suspects each group in which a rank is newly seen past such a call that another is stalled in."""
        stalled = {
            call.group: call.seq
            for rank in job.ranks
            for call in rank.operations
            if (call.on_stream or rank.sampled_at) and (call.waited >= _STALL_TIMEOUT or call.error)
            if call.state is State.PENDING and call.kind not in POINT_TO_POINT
        }
        overtaken = set()
        if stalled:
            overtaken = {
                (group.key, stalled[group.key], rank.rank)
                for rank in job.ranks
                for group in rank.groups
                if group.key in stalled and _is_past(group, stalled[group.key])
            }
        self.add(key for key, _, _ in overtaken - self._overtaken)
        self._overtaken = overtaken

    def expire(self, failed: Iterable[str]) -> None:
        """Drops the suspicions that are old, and those of groups that have failed.

        Call it only after a diagnosis in full, so that each suspicion gets one however slow that is.
        """
        now = time.monotonic()
        self._expires_at = {key: at for key, at in self._expires_at.items() if at > now}
        if self._expires_at:
            for key in failed:
                self._expires_at.pop(key, None)
