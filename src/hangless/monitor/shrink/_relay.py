"""Carries this host's shrink requests to their arbiters, and brings back the decisions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from hangless.monitor._hosts import Host
from hangless.monitor._protocol import NoArbiter
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._messages import Decision, HostJoinRequest
from hangless.monitor.net._timing import Timing
from hangless.monitor.shrink._waiters import Waiters


@dataclass
class _OpenRequest:
    """This host's request for one group, while it has no decision."""

    request: HostJoinRequest
    answered_at: float
    """When the arbiter last answered, or else when the first rank asked."""
    sent_at: float = -math.inf


class Relay:
    """Repeats each request once in each heartbeat interval, until the arbiter decides or is given up on."""

    def __init__(
        self, waiters: Waiters, table: HostTable, timing: Timing, call: Callable[[Host, wire.Call], None]
    ) -> None:
        self._waiters = waiters
        self._table = table
        self._timing = timing
        self._call = call
        self._open: dict[str, _OpenRequest] = {}  # By the group's key.

    def _arbiter_of(self, request: HostJoinRequest) -> Host | None:
        """The host of the group's first member, if it is known."""
        first_member = request.members[0][0]
        return self._table.hosts.get(self._table.host_of.get(first_member, ""))

    def poll(self) -> None:
        """Sends the requests that are due, and refuses the ranks whose arbiter stays silent."""
        now = self._timing.now()
        interval = self._timing.heartbeat_interval
        for request in self._waiters.take_changed_requests():
            earlier = self._open.get(request.group)
            self._open[request.group] = _OpenRequest(request, earlier.answered_at if earlier else now)
        for group, entry in list(self._open.items()):
            arbiter = self._arbiter_of(entry.request)
            if arbiter and now >= entry.sent_at + interval:
                entry.sent_at = now
                self._call(arbiter, entry.request)
            silent_for = now - entry.answered_at
            # An arbiter answers once in each interval, which may be longer than a short timeout.
            timeout = min(self._timing.unreachable_after, max(entry.request.timeout, 2 * interval))
            if not entry.request.ranks:  # A withdrawal is sent only once.
                del self._open[group]
            elif silent_for >= timeout:
                del self._open[group]
                self._waiters.refuse(group, NoArbiter(arbiter.name if arbiter else "", silent_for))

    def on_answer(self, host: str, answer: wire.Undecided | Decision) -> None:
        entry = self._open.get(answer.group)
        arbiter = self._arbiter_of(entry.request) if entry else None
        if entry is None or arbiter is None or arbiter.id != host:
            return
        entry.answered_at = self._timing.now()
        if isinstance(answer, Decision):
            del self._open[answer.group]
            self._waiters.answer(answer, self._table.here.ranks)
