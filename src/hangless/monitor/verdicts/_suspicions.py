"""When a judge reads past calls although it has no verdict yet: a mismatch on streams may hide there."""

from __future__ import annotations

import time
from collections.abc import Iterable

from hangless.record._snapshot import POINT_TO_POINT, JobSnapshot, State

_LOOK_FOR = 3.0  # Longer than a mismatch waits for ranks to be counted.
_STALLED_AFTER = 0.5


class Suspicions:
    def __init__(self) -> None:
        self._until: dict[str, float] = {}
        self._outrun: set[tuple[str, int, int]] = set()

    @property
    def groups(self) -> frozenset[str]:
        return frozenset(self._until)

    def add(self, keys: Iterable[str]) -> None:
        self._until.update(dict.fromkeys(keys, time.monotonic() + _LOOK_FOR))

    def notice(self, job: JobSnapshot) -> None:
        """A rank that has run past a stalled call has no record of it but in its history."""
        stalled = {
            call.group: call.seq
            for rank in job.ranks
            for call in rank.operations
            if call.on_stream and call.waited >= _STALLED_AFTER
            if call.state is State.PENDING and call.kind not in POINT_TO_POINT
        }
        outrun = {
            (view.key, stalled[view.key], rank.rank)
            for rank in (job.ranks if stalled else ())
            for view in rank.groups
            if view.completed > stalled.get(view.key, view.completed)
        }
        self.add(key for key, _, _ in outrun - self._outrun)
        self._outrun = outrun

    def drop(self, failed: Iterable[str]) -> None:
        """After a look in full, so that each gets one however slow looks are."""
        now = time.monotonic()
        self._until = {key: until for key, until in self._until.items() if until > now}
        for key in failed if self._until else ():
            self._until.pop(key, None)
