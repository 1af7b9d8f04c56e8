"""Decides whether this monitor is the coordinator.

Hosts are ordered by their lowest rank. A monitor becomes the coordinator when it has had no heartbeat from
an earlier one for a while, or finds that one gone. It steps down when it gets such a heartbeat. There is no
vote: two coordinators at once do no harm, and each side of a partition needs its own.
"""

from __future__ import annotations

import math

from hangless.monitor._hosts import Host
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._timing import Timing

# Once the coordinator is known to be gone, a host that has finished lets the others go first for this long.
_FINISHED_HOST_DELAY = 0.3


class Election:
    """One monitor's knowledge of who coordinates. `is_over` says that this host's ranks have ended."""

    def __init__(self, table: HostTable, timing: Timing) -> None:
        self._table = table
        self._timing = timing
        self._is_coordinator = False
        self._coordinator: Host | None = None
        self._heard_at = timing.now()
        self._first_host = table.here.id

    @property
    def coordinator(self) -> Host | None:
        """The other host that this one follows, if it has been heard lately."""
        is_current = self.silence < self._timing.expiry_timeout and self._gone_since is None
        return self._coordinator if is_current else None

    @property
    def _gone_since(self) -> float | None:
        """When the coordinator's host was found to be gone, if it was, on `Timing.clock`."""
        host = self._coordinator
        return self._table.ports[host.id].since if host and self._table.is_gone(host.id) else None

    @property
    def is_imminent(self) -> bool:
        """Whether the coordinator is gone and has no successor yet."""
        return not self._is_coordinator and self._gone_since is not None

    @property
    def silence(self) -> float:
        """The seconds since this monitor last heard a coordinator that it follows."""
        return self._timing.now() - self._heard_at

    def on_heartbeat(self, host: Host, is_over: bool) -> bool:
        """Takes a heartbeat from a host that acts as the coordinator. Returns whether to follow it."""
        here = self._table.here
        is_earlier = host.ranks[0] < here.ranks[0]
        # A host that has finished may be taken away soon, so it leaves the work to any other.
        leaves_it_to_others = is_over and not self._is_coordinator
        if host.id == here.id or not (is_earlier or leaves_it_to_others):
            return False
        if self.coordinator is None or host.ranks[0] <= self.coordinator.ranks[0]:
            self._coordinator = host
        self._is_coordinator = False
        self._heard_at = self._timing.now()
        return True

    def new_first_host(self) -> Host | None:
        """If a new host has become the first in the order, steps down and returns that host.

        While a job starts, a monitor may know of no earlier host. When it learns of one, it gives that
        host time to call.
        """
        first = self._table.order()[0]
        if first == self._first_host:
            return None
        self._first_host = first
        self._coordinator = None
        self._is_coordinator = False
        self._heard_at = self._timing.now()
        return self._table.hosts[first]

    def update(self, is_over: bool) -> bool:
        """Becomes the coordinator if the silence has lasted long enough. Returns whether this host is it."""
        delay = self._timing.election_delay(self._table.position())
        if (gone_since := self._gone_since) is not None:  # Only the part that keeps the hosts apart applies.
            stagger = delay - self._timing.expiry_timeout + (_FINISHED_HOST_DELAY if is_over else 0.0)
            self._is_coordinator = self._is_coordinator or self._timing.clock() > gone_since + stagger
        if is_over and delay > -math.inf:  # Hosts that still run ranks go first.
            delay += self._timing.expiry_timeout
        self._is_coordinator = self._is_coordinator or self.silence > delay
        return self._is_coordinator
