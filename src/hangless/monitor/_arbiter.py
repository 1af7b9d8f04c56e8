"""Decides who is in a group after a shrink. There is one arbiter, so all ranks hear the same list."""

from __future__ import annotations

import os
import secrets
import socket
import time
from dataclasses import dataclass, field

from hangless import _native
from hangless.diagnosis._survivors import earlier_decision, left_out
from hangless.monitor import _protocol as protocol
from hangless.monitor._observer import LONGEST_GAP, Observer
from hangless.record._folders import new_job_name
from hangless.record._snapshot import JobSnapshot


@dataclass
class _Round:
    request: protocol.Join
    joined: dict[socket.socket, protocol.Join] = field(default_factory=dict)
    excluded: set[int] = field(default_factory=set)
    waited: float = 0.0
    checked_at: float = field(default_factory=time.monotonic)


class Arbiter:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._rounds: dict[str, _Round] = {}
        self._decisions: dict[str, tuple[int, ...]] = {}

    def join(self, connection: socket.socket, request: protocol.Join) -> None:
        round = self._rounds.setdefault(request.group, _Round(request))
        round.joined[connection] = request
        if request.rank not in round.excluded:  # Of two ranks that exclude each other, the first stays.
            round.excluded.update(request.exclude)

    def withdraw(self, connection: socket.socket) -> None:
        for round in self._rounds.values():
            round.joined.pop(connection, None)

    def check(self) -> None:
        if not self._rounds:
            return
        job = self._observer.snapshot()
        for key, round in list(self._rounds.items()):
            round.waited += min(job.now - round.checked_at, LONGEST_GAP)
            round.checked_at = job.now
            if not round.joined or self._settle(job, key, round):
                del self._rounds[key]

    def _settle(self, job: JobSnapshot, key: str, round: _Round) -> bool:
        members = round.request.members
        out = left_out(job, key, members) | dict.fromkeys(round.excluded, "it was excluded")
        decided = self._decisions.get(key) or earlier_decision(job, key)
        if decided is None:
            joined = {request.rank for request in round.joined.values()}
            if not joined.union(out).issuperset(members) and round.waited < round.request.timeout:
                return False
            decided = self._decisions[key] = tuple(r for r in members if r in joined and r not in out)
            self._admit(round, decided)
        for connection, request in round.joined.items():
            late = "the monitor was lost while it answered" if request.rank in decided else "it came too late"
            protocol.send(connection, protocol.LeftOut(out.get(request.rank, late), decided))
        return True

    def _admit(self, round: _Round, members: tuple[int, ...]) -> None:
        """The memory comes with the answer, so that no rank needs another to make the new group."""
        peers = {request.rank: request.me for request in round.joined.values()}
        answer = protocol.Admitted(
            tuple(peers[rank] for rank in members), new_job_name(), secrets.token_hex(16)
        )
        memory = _native.memfd("hangless")
        for connection, request in list(round.joined.items()):
            if request.rank in members:
                protocol.send(connection, answer, [memory])
                del round.joined[connection]
        os.close(memory)
