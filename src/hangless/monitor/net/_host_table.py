"""What a monitor knows of its job's hosts: who they are, and what has become of them."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from hangless.monitor._hosts import Host
from hangless.monitor.net._messages import ClusterState
from hangless.monitor.net._rank_ranges import Runs, from_runs, to_runs
from hangless.monitor.net._timing import Timing
from hangless.record._snapshot import RankSnapshot


class RankSet:
    """A set of ranks that only grows, and is told and heard far more often than it changes."""

    def __init__(self) -> None:
        self._ranks: set[int] = set()
        self._runs: Runs = ()
        self._merged: Runs = ()
        self._counted = 0

    def add(self, ranks: Iterable[int]) -> None:
        self._ranks.update(ranks)

    def merge(self, runs: Runs) -> None:
        if runs != self._merged:
            self._merged = runs
            self._ranks.update(rank for run in runs for rank in range(*run))

    def has_any(self, host: Host) -> bool:
        return not self._ranks.isdisjoint(host.ranks)

    def has_all(self, host: Host) -> bool:
        return self._ranks.issuperset(host.ranks)

    def runs(self) -> Runs:
        if self._counted != len(self._ranks):
            self._counted, self._runs = len(self._ranks), to_runs(sorted(self._ranks))
        return self._runs


class HostTable:
    """Hosts are ordered by their lowest rank."""

    def __init__(self, here: Host, pace: Timing) -> None:
        self._here, self._pace = here.id, pace
        self.hosts: dict[str, Host] = {}
        self.host_of: dict[int, str] = {}
        self.known_at: dict[str, float] = {}
        self.heard, self.ended = RankSet(), RankSet()
        self.finals: dict[str, tuple[RankSnapshot, ...]] = {}
        """The last snapshots of hosts that have finished, on this host's clock."""
        self._lost: Runs = ()
        self._vouched_at: float | None = None
        self._order: list[str] = []
        self._position = 0
        self.add(here)
        self.heard.add(here.ranks)

    @property
    def here(self) -> Host:
        return self.hosts[self._here]

    def add(self, host: Host) -> Host | None:
        """Returns all that is now known of it. None, and no change, if it claims another's ranks."""
        known = self.hosts.get(host.id)
        if host == known:
            return known
        if not host.ranks or any(self.host_of.get(rank, host.id) != host.id for rank in host.ranks):
            return None
        ranks = tuple(sorted({*host.ranks, *(known.ranks if known else ())}))
        self.hosts[host.id] = replace(known or host, ranks=ranks)
        self.host_of.update(dict.fromkeys(ranks, host.id))
        self.known_at.setdefault(host.id, self._pace.now())
        if known is None or ranks[0] != known.ranks[0]:
            self._order = []
        return self.hosts[host.id]

    def order(self) -> list[str]:
        """The same object until the order changes."""
        if not self._order:
            self._order = sorted(self.hosts, key=lambda host: self.hosts[host].ranks[0])
            self._position = self._order.index(self._here)
        return self._order

    def position(self) -> int:
        self.order()
        return self._position

    def learn(self, lore: ClusterState, *, from_hub: bool) -> None:
        self.heard.merge(lore.heard)
        self.ended.merge(lore.ended)
        if from_hub:
            self._lost, self._vouched_at = lore.lost, self._pace.now()

    def lore(self, lost: Runs = ()) -> ClusterState:
        return ClusterState(self.heard.runs(), self.ended.runs(), lost)

    def last_contacts(self, hosts: Iterable[str]) -> dict[str, float]:
        """For a monitor that begins to call these: when the hub last knew them to answer."""
        now, lost = self._pace.now(), set(from_runs(self._lost))
        vouched_at = now if self._vouched_at is None else self._vouched_at

        def last_contact(host: Host) -> float:
            if not lost.isdisjoint(host.ranks):
                return vouched_at - self._pace.limit
            known_at = self.known_at[host.id]
            return max(vouched_at, known_at) if self.heard.has_any(host) else known_at

        return {host: last_contact(self.hosts[host]) for host in hosts}
