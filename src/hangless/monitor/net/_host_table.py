"""What a monitor knows of its job's hosts: where they are, and which have answered or finished."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from hangless.monitor._hosts import Host
from hangless.monitor.net._messages import ClusterState
from hangless.monitor.net._rank_ranges import RankRanges, from_ranges, to_ranges
from hangless.monitor.net._timing import Timing
from hangless.record._snapshot import RankSnapshot


class PortState(Enum):
    """What the kernel of a silent host says about its monitor's port. See `_prober.py`."""

    OPEN = auto()
    """A rank or the monitor still lives there."""
    REFUSED = auto()
    """None does."""
    VANISHED = auto()
    """The host closed its connection and then stopped answering, as a container does when it is removed."""


class ProbedPort(NamedTuple):
    """The state of a silent host's port, and since when it has been open or not, on `Timing.clock`."""

    state: PortState
    since: float


class RankSet:
    """A set of ranks that only grows.

    It travels with every heartbeat but seldom changes, so its conversions to and from ranges are cached.
    """

    def __init__(self) -> None:
        self._ranks: set[int] = set()
        self._last_merged: RankRanges = ()
        self._ranges: RankRanges = ()
        self._size_of_ranges = 0

    def add(self, ranks: Iterable[int]) -> None:
        self._ranks.update(ranks)

    def merge(self, ranges: RankRanges) -> None:
        if ranges != self._last_merged:
            self._last_merged = ranges
            self._ranks.update(rank for each in ranges for rank in range(*each))

    def has_any(self, host: Host) -> bool:
        return not self._ranks.isdisjoint(host.ranks)

    def has_all(self, host: Host) -> bool:
        return self._ranks.issuperset(host.ranks)

    def ranges(self) -> RankRanges:
        if self._size_of_ranges != len(self._ranks):
            self._size_of_ranges = len(self._ranks)
            self._ranges = to_ranges(sorted(self._ranks))
        return self._ranges


class HostTable:
    """The hosts that this monitor knows of, by id. They are ordered by their lowest rank."""

    def __init__(self, here: Host, timing: Timing) -> None:
        self.hosts: dict[str, Host] = {}
        self.host_of: dict[int, str] = {}
        self.known_at: dict[str, float] = {}
        """When this monitor first learned of each host."""
        self.heard = RankSet()
        """The ranks of hosts that have ever answered. Only such a host can become unreachable."""
        self.ended = RankSet()
        """The ranks of hosts that have finished."""
        self.final_snapshots: dict[str, tuple[RankSnapshot, ...]] = {}
        """The last snapshots of hosts that have finished, on this host's clock."""
        self.last_snapshots: dict[str, tuple[RankSnapshot, ...]] = {}
        """What a coordinator sent of its own host when a rank there left and others did not."""
        self.ports: dict[str, ProbedPort] = {}
        """Only for the silent hosts of whose port something is known."""
        self.stopped = RankSet()
        """The ranks that a coordinator has seen with SIGTERM."""
        self.stopped_at = 0.0
        """When they last had it, on this host's clock."""
        self._here = here.id
        self._timing = timing
        # The ranks that the coordinator's last heartbeat called unreachable, and when that came.
        self._lost: RankRanges = ()
        self._coordinator_heard_at: float | None = None
        self._order: list[str] = []  # Empty if it must be sorted again.
        self._position = 0
        self.add(here)
        self.heard.add(here.ranks)

    @property
    def here(self) -> Host:
        return self.hosts[self._here]

    def add(self, host: Host) -> Host | None:
        """Adds a host, or ranks to a known one, and returns all that is known of it.

        Returns None, and changes nothing, if the host has no ranks or claims those of another.
        """
        known = self.hosts.get(host.id)
        if host == known:
            return known
        if not host.ranks or any(self.host_of.get(rank, host.id) != host.id for rank in host.ranks):
            return None
        ranks = tuple(sorted({*host.ranks, *(known.ranks if known else ())}))
        self.hosts[host.id] = replace(known or host, ranks=ranks)
        self.host_of.update(dict.fromkeys(ranks, host.id))
        self.known_at.setdefault(host.id, self._timing.now())
        if known is None or ranks[0] != known.ranks[0]:
            self._order = []
        return self.hosts[host.id]

    def set_port(self, host: str, state: PortState) -> None:
        stays_gone = self.is_gone(host) and state is not PortState.OPEN
        self.ports[host] = ProbedPort(state, self.ports[host].since if stays_gone else self._timing.clock())

    def is_gone(self, host: str) -> bool:
        """Whether all processes of the job on that host seem to have ended, its monitor among them."""
        return host in self.ports and self.ports[host].state is not PortState.OPEN

    def order(self) -> list[str]:
        """The hosts' ids in order. This is the same object for as long as the order does not change."""
        if not self._order:
            self._order = sorted(self.hosts, key=lambda host: self.hosts[host].ranks[0])
            self._position = self._order.index(self._here)
        return self._order

    def position(self) -> int:
        """This host's index in the order."""
        self.order()
        return self._position

    def state(self, lost: RankRanges = ()) -> ClusterState:
        """What this monitor can tell another."""
        return ClusterState(self.heard.ranges(), self.ended.ranges(), lost)

    def merge(self, state: ClusterState, *, from_coordinator: bool) -> None:
        """Adds what another monitor knows. Only the coordinator is believed about lost hosts."""
        self.heard.merge(state.heard)
        self.ended.merge(state.ended)
        if from_coordinator:
            self._lost = state.lost
            self._coordinator_heard_at = self._timing.now()

    def last_contacts(self, hosts: Iterable[str]) -> dict[str, float]:
        """Estimates when each of these hosts last answered, for a monitor that begins to call them.

        A new coordinator thus goes on counting a silence that the one before it had seen.
        """
        now = self._timing.now()
        lost = set(from_ranges(self._lost))
        confirmed_at = now if self._coordinator_heard_at is None else self._coordinator_heard_at

        def last_contact(host: Host) -> float:
            if not lost.isdisjoint(host.ranks):
                return confirmed_at - self._timing.unreachable_after
            known_at = self.known_at[host.id]
            return max(confirmed_at, known_at) if self.heard.has_any(host) else known_at

        return {host: last_contact(self.hosts[host]) for host in hosts}
