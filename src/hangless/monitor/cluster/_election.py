"""Who is the hub: any monitor that has not heard an earlier one lately. Two at once do no harm."""

from __future__ import annotations

import math

from hangless.monitor._hosts import Host
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._timing import Timing


class Election:
    def __init__(self, roster: HostTable, pace: Timing) -> None:
        self._roster, self._pace = roster, pace
        self._is_hub = False
        self._hub: Host | None = None
        self._heard_at = pace.now()
        self._first = roster.here.id

    @property
    def hub(self) -> Host | None:
        """The other host that this one follows."""
        return self._hub if self.silence < self._pace.lapse else None

    @property
    def silence(self) -> float:
        return self._pace.now() - self._heard_at

    def on_beat(self, host: Host, is_over: bool) -> bool:
        """Returns whether to follow that hub. A host that has finished leaves the work to any other."""
        here = self._roster.here
        if host.id == here.id or not (host.ranks[0] < here.ranks[0] or (is_over and not self._is_hub)):
            return False
        if self.hub is None or host.ranks[0] <= self.hub.ranks[0]:
            self._hub = host
        self._is_hub, self._heard_at = False, self._pace.now()
        return True

    def new_first_host(self) -> Host | None:
        """While a job starts, each host is the first that it knows of. An earlier one gets time to call."""
        first = self._roster.order()[0]
        if first == self._first:
            return None
        self._first, self._is_hub, self._heard_at = first, False, self._pace.now()
        return self._roster.hosts[first]

    def is_hub(self, is_over: bool) -> bool:
        delay = self._pace.claim_after(self._roster.position())
        if is_over and delay > -math.inf:
            delay += self._pace.lapse
        self._is_hub = self._is_hub or self.silence > delay
        return self._is_hub
