"""Reads this host's ranks for `hangless status`, with stacks that are kept apart from the diagnosis."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from hangless.monitor._protocol import Inspect, Message
from hangless.monitor.local._observer import Observer, RankProcess
from hangless.monitor.local._stack_collector import threads_from_outside
from hangless.monitor.local._stack_dump import find_py_spy
from hangless.monitor.net._messages import MAX_HISTORY
from hangless.monitor.net._packing import Packed, Packer
from hangless.record._snapshot import Stacks

# After this, a query goes on without the missing stacks. No verdict waits, so it can be generous.
_STACKS_TIMEOUT = 2.0
# A query is forgotten after this long, when both of its phases are over. All hosts may have one at once.
_MAX_QUERY_AGE = 30.0
# The ranks share a budget of past calls for the whole job, within limits for each rank.
_CALLS_PER_JOB = 2**17
_MIN_CALLS_PER_RANK = 16
_MAX_CALLS_PER_RANK = 1024


def status_history(observer: Observer) -> int:
    """How many past calls to read of each rank. It costs a monitor no more than a verdict's history."""
    share_of_job = max(_MIN_CALLS_PER_RANK, _CALLS_PER_JOB // observer.job.world_size)
    share_of_host = MAX_HISTORY // max(1, len(observer.ranks))
    return min(_MAX_CALLS_PER_RANK, share_of_job, share_of_host)


class _Query(NamedTuple):
    """What a host remembers of a query for stacks."""

    began_at: float
    stacks: dict[int, Stacks]
    """The stacks of the collection that it began or joined. Another may begin before the query reads them."""


class LocalStatus:
    """This host's part in a query, whichever host the query was made on."""

    def __init__(self, observer: Observer, send: Callable[[int, Message], bool], wake: Callable[[], None]):
        self._observer = observer
        self._send = send
        self._wake = wake
        self._stacks: dict[int, Stacks] = {}
        """Those of the latest collection."""
        self._asked: set[int] = set()
        """The ranks whose watchdogs owe an answer, which may come much later."""
        self._reading: set[int] = set()
        """The ranks that a thread is reading from outside."""
        self._queries: dict[str, _Query] = {}
        self._began_at = -math.inf

    @property
    def has_watched_ranks(self) -> bool:
        """Whether some rank's ledger is brought up to date only when that rank is asked for its stacks."""
        return any(process.header and process.header.sampled_at for process in self._observer.ranks.values())

    def collect_stacks(self, query_id: str) -> bool:
        """Begins to collect stacks for a new query, unless that is under way. Returns whether it is over."""
        if query_id not in self._queries:
            if self._is_collection_over:
                self._begin_collection()
            self._queries[query_id] = _Query(time.monotonic(), self._stacks)
        # A later collection begins only once this query's is over.
        has_later_collection = self._queries[query_id].stacks is not self._stacks
        return has_later_collection or self._is_collection_over

    @property
    def _is_collection_over(self) -> bool:
        asked = (self._observer.ranks[rank] for rank in self._asked)
        may_answer = any(process.active and not (process.stopped or process.gil_held) for process in asked)
        return not (may_answer or self._reading) or time.monotonic() > self._began_at + _STACKS_TIMEOUT

    def _begin_collection(self) -> None:
        self._stacks = {}
        self._began_at = time.monotonic()
        since = self._began_at - _MAX_QUERY_AGE
        self._queries = {id: query for id, query in self._queries.items() if query.began_at > since}
        for rank, process in self._observer.ranks.items():
            if not process.active or rank in self._reading:
                continue
            if process.stopped or process.gil_held or process.ledger is None:
                self._reading.add(rank)
                threading.Thread(target=self._read_from_outside, args=(process,), daemon=True).start()
            elif rank not in self._asked and self._send(rank, Inspect()):
                self._asked.add(rank)

    def _read_from_outside(self, process: RankProcess) -> None:
        try:
            if threads := threads_from_outside(process, find_py_spy()):
                self._stacks[process.peer.rank] = Stacks(time.monotonic(), tuple(threads))
        finally:
            self._reading.discard(process.peer.rank)  # After the stacks: the loop may read them at once.
            self._wake()

    def accept_stacks(self, rank: int, stacks: Stacks) -> bool:
        """Keeps a watchdog's stacks if a query asked for them. Returns whether one did."""
        if rank not in self._asked:
            return False
        self._asked.remove(rank)
        self._stacks[rank] = stacks
        return True

    def read(self, query_id: str, *, with_stacks: bool) -> Packed:
        """The packed snapshots of this host's ranks, on this host's clock."""
        self._observer.discover()
        stacks = self._queries[query_id].stacks if with_stacks and query_id in self._queries else {}
        ranks = self._observer.snapshot(status_history(self._observer)).ranks
        return Packer().pack(replace(rank, stacks=stacks.get(rank.rank)) for rank in ranks)
