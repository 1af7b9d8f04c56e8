"""Asks the other hosts on behalf of a visitor. It is apart from the hub's rounds, and changes none."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from hangless.monitor._hosts import Host
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._clocks import Offset
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._packing import Packed
from hangless.monitor.net._timing import Timing
from hangless.monitor.status._local import LocalStatus
from hangless.monitor.status._server import Part

_TRIPS = 4  # The first also pays for the connection; the quickest bound the offset of the clocks.
_PATIENCE = 1.5  # Counted from the last answer that brought a host further.
_LONGEST = 10.0
_POLL_EVERY, _REPEAT_AFTER = 0.05, 0.4


@dataclass
class _Peer:
    host: Host
    due_at: float = -math.inf
    trips: int = 0
    offset: Offset | None = None
    is_ready: bool = False
    packed: Packed | None = None


class RemoteStatus:
    def __init__(
        self, roster: HostTable, pace: Timing, glimpse: LocalStatus, call: Callable[[Host, wire.Call], None]
    ) -> None:
        self._roster, self._pace, self._glimpse, self._call = roster, pace, glimpse, call
        self._peers: dict[str, _Peer] = {}
        self._visit, self._stacks, self._is_reading = "", False, False
        self._began_at = self._moved_at = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._peers)

    def answer_to(self, peek: wire.HostStatusRequest) -> wire.HostStatusReply:
        heard_at = self._pace.clock()
        packed = self._glimpse.read(with_stacks=peek.stacks) if peek.read else None
        is_ready = peek.read or not peek.stacks or self._glimpse.has_stacks(peek.visit)
        return wire.HostStatusReply(peek.visit, peek.sent_at, heard_at, self._pace.clock(), is_ready, packed)

    def begin(self, visit: str, *, stacks: bool) -> None:
        roster = self._roster
        self._peers = {id: _Peer(host) for id, host in roster.hosts.items() if id != roster.here.id}
        self._visit, self._stacks, self._is_reading = visit, stacks, False
        self._began_at = self._moved_at = self._pace.now()

    def are_ready(self) -> bool:
        return self._press([peer for peer in self._peers.values() if not peer.is_ready])

    def read(self) -> None:
        self._is_reading = True
        self._began_at = self._moved_at = self._pace.now()
        for peer in self._peers.values():
            if peer.offset:
                self._ask(peer)

    def parts(self) -> list[Part] | None:
        """None while a host is worth waiting for."""
        if not self._press([peer for peer in self._peers.values() if peer.offset and peer.packed is None]):
            return None
        peers, self._peers = self._peers.values(), {}
        ended, same = self._roster.ended, Offset(0.0, 0.0)
        return [
            Part(p.packed, p.offset or same, p.host.name, p.host.ranks, ended.has_all(p.host)) for p in peers
        ]

    def _press(self, awaited: list[_Peer]) -> bool:
        """Asks them again when it is time. Returns whether to go on without them."""
        now = self._pace.now()
        if not awaited or now > min(self._moved_at + _PATIENCE, self._began_at + _LONGEST):
            return True
        for peer in awaited:
            if now >= peer.due_at:
                self._ask(peer)
        return False

    def _ask(self, peer: _Peer) -> None:
        # A line that is not used for three beats is hung up.
        peer.due_at = self._pace.now() + min(_REPEAT_AFTER, 2 * self._pace.beat)
        self._call(
            peer.host, wire.HostStatusRequest(self._visit, self._pace.clock(), self._stacks, self._is_reading)
        )

    def on_answer(self, host: str, answer: wire.HostStatusReply) -> None:
        peer = self._peers.get(host)
        if peer is None or answer.visit != self._visit:
            return
        newer = Offset(answer.sent_at - answer.heard_at, self._pace.clock() - answer.answered_at)
        now = self._pace.now()
        peer.offset = (peer.offset and peer.offset.narrowed(newer, max(0.0, now - self._moved_at))) or newer
        self._moved_at, peer.trips = now, peer.trips + 1
        if answer.packed is not None:
            peer.packed = answer.packed
        elif not self._is_reading:
            peer.is_ready = answer.is_ready and peer.trips >= _TRIPS
            peer.due_at = now + _POLL_EVERY * (not answer.is_ready)
