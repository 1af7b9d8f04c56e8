"""The caller's side: beats to a set of hosts, and rounds that make one snapshot of all their ranks.

In a round's snapshot, a rank was either read after the round began, or is over, or has a `silence`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangless.monitor._hosts import Host
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._clocks import Offset
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._packing import unpack
from hangless.monitor.net._rank_ranges import Runs, to_runs
from hangless.monitor.net._timing import Timing
from hangless.record._snapshot import Departure, JobSnapshot, RankSnapshot, Silence

_PATIENCE = 0.5  # Counted from the last sample that came.
_STARTING_TAKES = 3.0


@dataclass
class Contact:
    heard_at: float
    called_at: float
    is_over: bool
    offset: Offset | None = None
    measured_at: float = 0.0
    asked_at: float = -math.inf
    ranks: tuple[RankSnapshot, ...] = ()
    kept: Runs = ()
    over_at: float | None = None


@dataclass
class Round:
    number: int
    history: int
    names: frozenset[str]
    began_at: float
    """On the snapshot's clock."""
    moved_at: float
    awaited: set[str] = field(default_factory=set)
    answered: set[str] = field(default_factory=set)
    inspected: set[int] = field(default_factory=set)
    strays: dict[int, str] = field(default_factory=dict)
    """The hosts of ranks that only their own monitor knows of so far."""


class Gather:
    def __init__(
        self, roster: HostTable, pace: Timing, world_size: int, call: Callable[[Host, wire.Call], None]
    ) -> None:
        self.contacts: dict[str, Contact] = {}
        self.round: Round | None = None
        self._roster, self._pace, self._world_size, self._call = roster, pace, world_size, call
        self._rounds = 0

    def cover(self, hosts: Collection[str]) -> list[str]:
        """Returns those that are new."""
        roster, now = self._roster, self._pace.now()
        self.contacts = {host: self.contacts[host] for host in hosts if host in self.contacts}
        new = roster.last_contacts(host for host in hosts if host not in self.contacts)
        for host, heard_at in new.items():
            self.contacts[host] = Contact(heard_at, now, roster.ended.has_all(roster.hosts[host]))
        if not self.contacts:
            self.round = None
        elif self.round:
            self.round.awaited = (
                self.round.awaited & self.contacts.keys()
            ) | new.keys() - roster.finals.keys()
            self.round.moved_at = now if new else self.round.moved_at
        return list(new)

    def beat(self, hosts: Collection[str], *, is_hub: bool, may_be_late: bool) -> None:
        roster = self._roster
        lost = (roster.hosts[host] for host, silence in self.silences() if silence >= self._pace.limit)
        lore = roster.lore(to_runs(sorted(rank for host in lost for rank in host.ranks)))
        for host in hosts:
            offset = self.contacts[host].offset
            beat = wire.Heartbeat(roster.here, self._pace.clock(), offset, lore, is_hub, may_be_late)
            self._call(roster.hosts[host], beat)

    def silences(self) -> Iterator[tuple[str, float]]:
        """The hosts that were once heard and should still answer, but have missed a beat."""
        now, roster = self._pace.now(), self._roster
        for host, contact in self.contacts.items():
            is_late = now - contact.heard_at > 1.5 * self._pace.beat
            if is_late and not contact.is_over and roster.heard.has_any(roster.hosts[host]):
                yield host, now - contact.heard_at

    def is_starting(self, host: str) -> bool:
        """Its monitor has not been heard, but may only have been slow to start."""
        roster = self._roster
        is_new = self._pace.now() < roster.known_at[host] + _STARTING_TAKES
        return is_new and roster.hosts[host].port > 0 and not roster.heard.has_any(roster.hosts[host])

    def has_nothing_to_wait_for(self) -> bool:
        """Each host has finished, or has been silent for too long, or could never be reached."""
        now, roster = self._pace.now(), self._roster

        def may_answer(host: str, contact: Contact) -> bool:
            if roster.heard.has_any(roster.hosts[host]):
                return now < contact.heard_at + self._pace.stay
            return self.is_starting(host) or now < contact.called_at + _PATIENCE

        return not any(may_answer(*pair) for pair in self.contacts.items() if not pair[1].is_over)

    def on_echo(self, host: str, echo: wire.HeartbeatReply) -> None:
        roster, contact = self._roster, self.contacts.get(host)
        if contact is None or echo.host.id != host or echo.sent_at > self._pace.clock():
            return
        if (known := roster.add(echo.host)) is None:
            return
        if echo.hub:
            roster.add(echo.hub)
        if echo.lore:
            roster.learn(echo.lore, from_hub=False)
        roster.heard.add(known.ranks)
        self._measure(contact, echo.sent_at, echo.answered_at)
        contact.heard_at, contact.is_over, contact.kept = self._pace.now(), echo.is_over, echo.kept
        if not echo.is_over:
            roster.finals.pop(host, None)
        round = self.round
        # Messages keep their order, so the echo of a later beat shows that the question was lost.
        if (
            round
            and host not in round.answered
            and (host not in round.awaited or echo.sent_at > contact.asked_at)
        ):
            self._ask(host, round)

    def _measure(self, contact: Contact, sent_at: float, answered_at: float) -> bool:
        """Returns whether the earlier offset still holds."""
        now = self._pace.clock()
        newer = Offset.of_round_trip(sent_at, answered_at, now)
        narrowed = contact.offset and contact.offset.narrowed(newer, now - contact.measured_at)
        contact.offset, contact.measured_at = narrowed or newer, now
        return narrowed is not None

    def begin_round(self, history: int, names: frozenset[str]) -> None:
        self._rounds += 1
        now = self._pace.now()
        round = self.round = Round(self._rounds, history, names, self._pace.clock(), now)
        for host, contact in self.contacts.items():
            contact.asked_at = -math.inf
            last_sign = max(contact.heard_at + self._pace.beat, contact.called_at)
            if now < last_sign + _PATIENCE or self.is_starting(host):
                self._ask(host, round)

    def _ask(self, host: str, round: Round) -> None:
        contact = self.contacts[host]
        if host in self._roster.finals:
            return
        round.awaited.add(host)
        if contact.offset:  # Otherwise its first echo brings us back.
            contact.asked_at = self._pace.clock()
            ask = wire.SnapshotRequest(round.number, contact.offset, round.history, round.names)
            self._call(self._roster.hosts[host], ask)

    def on_sample(self, host: str, sample: wire.SnapshotReply) -> None:
        roster, contact, round = self._roster, self.contacts.get(host), self.round
        is_awaited = round is not None and sample.round == round.number and host in round.awaited
        ranks = unpack(sample.packed, self._world_size)
        if contact is None or ranks is None or any(roster.host_of.get(r.rank, host) != host for r in ranks):
            return
        is_awaited = is_awaited and contact.asked_at > -math.inf
        if round and is_awaited and not self._measure(contact, contact.asked_at, sample.answered_at):
            self._ask(host, round)  # Its times were moved by an offset that no longer holds.
            return
        contact.heard_at, contact.ranks, contact.is_over = self._pace.now(), ranks, sample.is_over
        if sample.is_over:
            roster.finals[host] = ranks
            roster.ended.add(rank.rank for rank in ranks)
        if round and (is_awaited or sample.is_over):
            round.awaited.discard(host)
            round.answered.add(host)
            round.inspected.update(sample.inspected)
            round.strays.update({rank.rank: host for rank in ranks if rank.rank not in roster.host_of})
            round.moved_at = contact.heard_at

    def finish_round(self) -> tuple[Round, JobSnapshot] | None:
        """None while there is a host worth waiting for."""
        round, now = self.round, self._pace.now()
        if round is None or (round.awaited and now < round.moved_at + _PATIENCE):
            return None
        if any(map(self.is_starting, round.awaited)):
            return None
        self.round = None
        ranks: dict[int, RankSnapshot] = {}
        for host, contact in self.contacts.items():
            if host in round.answered:
                known = contact.ranks
            else:
                known = self._roster.finals.get(host) or self._from_memory(self._roster.hosts[host], now)
            ranks.update({rank.rank: rank for rank in known})
        # What was read later than `now` does no harm, but a rule that waits for news must not be misled.
        return round, JobSnapshot(
            self._world_size, round.began_at, tuple(map(ranks.__getitem__, sorted(ranks)))
        )

    def _from_memory(self, host: Host, now: float) -> tuple[RankSnapshot, ...]:
        contact, limit = self.contacts[host.id], self._pace.limit
        ranks = {rank: RankSnapshot(rank, host.name, has_ledger=False) for rank in host.ranks}
        if contact.is_over:  # Its last snapshots were lost with a hub.
            contact.over_at = contact.over_at or self._pace.clock()
            return tuple(replace(rank, left=Departure(contact.over_at, "exited")) for rank in ranks.values())
        ranks.update((rank.rank, rank) for rank in contact.ranks)
        ever_heard = self._roster.heard.has_any(host)
        silence = Silence(now - contact.heard_at, None if math.isinf(limit) else limit, ever_heard)
        return tuple(replace(rank, silence=silence) for rank in ranks.values())
