"""The ranks of this host that wait for the decision on a shrink, each on a connection of its own."""

from __future__ import annotations

import itertools
import os
import socket
from collections.abc import Container

from hangless import _native
from hangless.diagnosis._survivors import earlier_decision
from hangless.monitor import _protocol as protocol
from hangless.monitor.local._observer import Observer
from hangless.monitor.net._messages import Decision, HostJoinRequest, RankJoinRequest
from hangless.monitor.net._rank_ranges import from_ranges, to_ranges
from hangless.monitor.shrink._arbiter import PORTS
from hangless.system import _unix_socket as unix_socket


class Waiters:
    """Combines the ranks' `Join` messages into one request for each group, and sends them the answer."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._waiting: dict[str, dict[socket.socket, protocol.Join]] = {}  # By the group's key.
        # The groups whose waiting ranks have changed, each with the message that was last added or removed.
        self._changed: dict[str, protocol.Join] = {}
        self._groups_with_memory: set[str] = set()

    @property
    def has_any(self) -> bool:
        return bool(self._waiting)

    def join(self, connection: socket.socket, join: protocol.Join) -> None:
        self._waiting.setdefault(join.group, {})[connection] = join
        self._changed[join.group] = join

    def withdraw(self, connection: socket.socket) -> None:
        """Removes the request that was made on a connection which has closed, if there is one."""
        for group, waiting in list(self._waiting.items()):
            if join := waiting.pop(connection, None):
                self._changed[group] = join
            if not waiting:
                del self._waiting[group]

    def take_changed_requests(self) -> list[HostJoinRequest]:
        """This host's request for each group whose waiting ranks have changed since the last call."""
        changed, self._changed = self._changed, {}
        return [
            HostJoinRequest(group, to_ranges(join.members), join.timeout, self._rank_requests(group))
            for group, join in changed.items()
        ]

    def _rank_requests(self, group: str) -> tuple[RankJoinRequest, ...]:
        return tuple(
            RankJoinRequest(
                rank=join.rank,
                ports=(join.me.store_port, join.me.monitor_port),
                exclude=to_ranges(sorted(set(join.exclude))),
            )
            for join in self._waiting.get(group, {}).values()
        )

    def refuse(self, group: str, refusal: protocol.NoArbiter) -> None:
        for connection in self._waiting.pop(group, {}):
            unix_socket.send(connection, refusal)

    def answer(self, decision: Decision, local_ranks: Container[int] | None = None) -> None:
        """Tells each waiting rank whether it is in the new group. `local_ranks` is None on a single host."""
        waiting = self._waiting.pop(decision.group, {})
        self._changed.pop(decision.group, None)
        members = from_ranges(decision.members)
        admitted = {connection: join for connection, join in waiting.items() if join.rank in members}
        share_memory = local_ranks is None or all(rank in local_ranks for rank in members)
        # A member cannot be admitted once the new job's name is lost, or the group's memory has been given
        # out without it. It would end up in a group of its own.
        if admitted and decision.job and not (share_memory and self._has_given_memory(decision.group)):
            self._admit(admitted, decision, share_memory)
            waiting = {connection: join for connection, join in waiting.items() if connection not in admitted}
        reasons = dict(decision.reasons)
        for connection, join in waiting.items():
            usual = "the monitor was lost while it answered" if connection in admitted else "it came too late"
            unix_socket.send(connection, protocol.LeftOut(reasons.get(join.rank, usual), members))

    def _has_given_memory(self, group: str) -> bool:
        """Whether this monitor, or one before it, has handed out the new group's shared memory."""
        return group in self._groups_with_memory or bool(earlier_decision(self._observer.snapshot(), group))

    def _admit(
        self, admitted: dict[socket.socket, protocol.Join], decision: Decision, share_memory: bool
    ) -> None:
        """Sends `Admitted`. The memory comes with it, so that no rank needs another to make the group."""
        local_peers = {join.rank: join.me for join in admitted.values()}
        ports = itertools.chain(PORTS.iter_unpack(decision.ports), itertools.repeat((0, 0)))
        peers = (
            local_peers.get(rank)
            or protocol.Peer(rank, pid=0, started=0, store_port=store_port, monitor_port=monitor_port)
            for rank, (store_port, monitor_port) in zip(from_ranges(decision.members), ports, strict=False)
        )
        answer = protocol.Admitted(tuple(peers), decision.job, decision.secret)
        fds = [_native.memfd("hangless")] if share_memory else []
        for connection in admitted:
            unix_socket.send(connection, answer, fds)
        if share_memory:
            self._groups_with_memory.add(decision.group)
            os.close(fds[0])
