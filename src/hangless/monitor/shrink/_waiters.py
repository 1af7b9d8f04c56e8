"""This host's ranks that wait for a shrink, each on a connection of its own."""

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
from hangless.monitor.net._rank_ranges import from_runs, to_runs
from hangless.monitor.shrink._arbiter import PORTS
from hangless.system import _unix_socket as unix_socket


class Waiters:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._joined: dict[str, dict[socket.socket, protocol.Join]] = {}
        self._changed: dict[str, protocol.Join] = {}
        self._given_memory: set[str] = set()

    def join(self, connection: socket.socket, request: protocol.Join) -> None:
        self._joined.setdefault(request.group, {})[connection] = request
        self._changed[request.group] = request

    def withdraw(self, connection: socket.socket) -> None:
        for group, joined in list(self._joined.items()):
            if request := joined.pop(connection, None):
                self._changed[group] = request
            if not joined:
                del self._joined[group]

    def changes(self) -> list[HostJoinRequest]:
        """The petitions that differ from when this was last called."""
        changed, self._changed = self._changed, {}
        return [
            HostJoinRequest(group, to_runs(request.members), request.timeout, self._applications(group))
            for group, request in changed.items()
        ]

    def _applications(self, group: str) -> tuple[RankJoinRequest, ...]:
        return tuple(
            RankJoinRequest(
                join.rank, (join.me.store_port, join.me.monitor_port), to_runs(sorted({*join.exclude}))
            )
            for join in self._joined.get(group, {}).values()
        )

    def refuse(self, group: str, refusal: protocol.NoArbiter) -> None:
        for connection in self._joined.pop(group, {}):
            unix_socket.send(connection, refusal)

    def answer(self, decision: Decision, here: Container[int] | None = None) -> None:
        """`here` has this host's ranks, unless the job has no others."""
        joined, members = self._joined.pop(decision.group, {}), from_runs(decision.members)
        self._changed.pop(decision.group, None)
        admitted = {connection: join for connection, join in joined.items() if join.rank in members}
        share_memory = here is None or all(rank in here for rank in members)
        if admitted and decision.job and not (share_memory and self._has_given_memory(decision.group)):
            self._admit(admitted, decision, share_memory)
            joined = {connection: join for connection, join in joined.items() if connection not in admitted}
        reasons = dict(decision.reasons)
        for connection, join in joined.items():
            late = "the monitor was lost while it answered" if connection in admitted else "it came too late"
            unix_socket.send(connection, protocol.LeftOut(reasons.get(join.rank, late), members))

    def _has_given_memory(self, group: str) -> bool:
        return group in self._given_memory or bool(earlier_decision(self._observer.snapshot(), group))

    def _admit(
        self, admitted: dict[socket.socket, protocol.Join], decision: Decision, share_memory: bool
    ) -> None:
        """The memory comes with the answer, so that no rank needs another to make the new group."""
        own = {join.rank: join.me for join in admitted.values()}
        offered = itertools.chain(PORTS.iter_unpack(decision.ports), itertools.repeat((0, 0)))
        peers = (
            own.get(rank) or protocol.Peer(rank, 0, 0, -1, *ports)
            for rank, ports in zip(from_runs(decision.members), offered, strict=False)
        )
        answer = protocol.Admitted(tuple(peers), decision.job, decision.secret)
        fds = [_native.memfd("hangless")] if share_memory else []
        for connection in admitted:
            unix_socket.send(connection, answer, fds)
        for fd in fds:
            self._given_memory.add(decision.group)
            os.close(fd)
