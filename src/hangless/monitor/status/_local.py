"""A host's ranks as `hangless status` sees them. Nothing found here reaches a verdict or a report."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from hangless.monitor._protocol import Inspect, Message
from hangless.monitor.local._observer import Observer, RankProcess
from hangless.monitor.local._stack_collector import threads_from_outside
from hangless.monitor.local._stack_dump import find_py_spy
from hangless.monitor.net._messages import MAX_HISTORY
from hangless.monitor.net._packing import Packed, Packer
from hangless.record._snapshot import Stacks

_PATIENCE = 2.0
_MOST_VISITS = 64  # At once, each from another host.
_MOST_CALLS, _FEWEST_CALLS, _CALLS_IN_JOB = 1024, 16, 2**17


def history_for(observer: Observer) -> int:
    """Past calls for each rank: no more work for a monitor than the wording of a verdict."""
    in_job = max(_FEWEST_CALLS, _CALLS_IN_JOB // observer.job.world_size)
    return min(_MOST_CALLS, in_job, MAX_HISTORY // max(1, len(observer.ranks)))


class LocalStatus:
    def __init__(self, observer: Observer, tell: Callable[[int, Message], bool], wake: Callable[[], None]):
        self._observer, self._tell, self._wake = observer, tell, wake
        self._stacks: dict[int, Stacks] = {}
        self._asked: set[int] = set()
        """Watchdogs that owe an answer, which may come much later."""
        self._spied: set[int] = set()
        self._visits: deque[str] = deque(maxlen=_MOST_VISITS)
        self._began_at = -math.inf

    def has_stacks(self, visit: str) -> bool:
        """Begins to take them for a new visit, unless that is under way. True once it is over."""
        if visit not in self._visits:
            self._visits.append(visit)
            if self._is_over:
                self._begin()
        return self._is_over

    @property
    def _is_over(self) -> bool:
        ranks = self._observer.ranks
        owed = any(ranks[r].active and not (ranks[r].stopped or ranks[r].gil_held) for r in self._asked)
        return not (owed or self._spied) or time.monotonic() > self._began_at + _PATIENCE

    def _begin(self) -> None:
        self._stacks, self._began_at = {}, time.monotonic()
        for rank, watched in self._observer.ranks.items():
            if not watched.active or rank in self._spied:
                continue
            if watched.stopped or watched.gil_held:
                self._spied.add(rank)
                threading.Thread(target=self._spy, args=(watched,), daemon=True).start()
            elif rank not in self._asked and self._tell(rank, Inspect()):
                self._asked.add(rank)

    def _spy(self, watched: RankProcess) -> None:
        try:
            if threads := threads_from_outside(watched, find_py_spy()):
                self._stacks[watched.peer.rank] = Stacks(time.monotonic(), tuple(threads))
        finally:
            self._spied.discard(watched.peer.rank)
            self._wake()

    def claim(self, rank: int, answer: Stacks) -> bool:
        """Returns whether that answer of a watchdog was asked for here."""
        if rank not in self._asked:
            return False
        self._asked.remove(rank)
        self._stacks[rank] = answer
        return True

    def read(self, *, with_stacks: bool) -> Packed:
        self._observer.discover()
        known = self._stacks if with_stacks else {}
        ranks = self._observer.snapshot(history_for(self._observer)).ranks
        return Packer().pack(replace(rank, stacks=known.get(rank.rank)) for rank in ranks)
