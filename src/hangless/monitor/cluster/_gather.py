"""The side of a monitor that calls: heartbeats to a set of hosts, and rounds that gather their snapshots.

In a round's snapshot, each rank was read after the round began, or has ended, or is marked with a
`silence`. So the diagnosis never takes old information for new.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangless.diagnosis.model._silent_hosts import as_dead, calls_confirm_death
from hangless.monitor._hosts import Host
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._clocks import Offset
from hangless.monitor.net._host_table import HostTable, PortState
from hangless.monitor.net._packing import unpack
from hangless.monitor.net._rank_ranges import RankRanges, to_ranges
from hangless.monitor.net._timing import REPLY_TIMEOUT, Timing
from hangless.record._snapshot import Departure, JobSnapshot, RankSnapshot, Signal, Silence

# A new host that has never answered is waited for this long, since its monitor may still be starting.
_STARTUP_TIMEOUT = 3.0


@dataclass
class Contact:
    """What a caller knows about one of the hosts that it calls."""

    heard_at: float
    """When it last answered."""
    first_called_at: float
    is_over: bool
    """All its ranks have left or died."""
    offset: Offset | None = None
    """From its clock to ours. None until it has answered."""
    measured_at: float = 0.0
    """When `offset` was last updated, on `Timing.clock`."""
    asked_at: float = -math.inf
    """When this round's request was sent to it, on `Timing.clock`."""
    ranks: tuple[RankSnapshot, ...] = ()
    """The last snapshots that it sent."""
    stored_ranks: RankRanges = ()
    """The ranks whose final snapshots it has."""
    assumed_exit_at: float | None = None
    """The time given to its ranks' exits, if it has finished and its final snapshots are lost."""
    died_at: float | None = None
    """When it was found gone, once calls have confirmed that its ranks died then."""


@dataclass
class Round:
    """One request for snapshots to all hosts, and the state of the replies."""

    number: int
    history: int
    detailed_groups: frozenset[str]
    began_at: float
    """On `Timing.clock`, like the times in snapshots."""
    progress_at: float
    """When the last reply came, or a host was added."""
    awaited: set[str] = field(default_factory=set)
    answered: set[str] = field(default_factory=set)
    inspected: set[int] = field(default_factory=set)
    """The ranks whose stacks have been collected, or cannot be."""
    unlisted_ranks: dict[int, str] = field(default_factory=dict)
    """The hosts of ranks that are not in the host table yet, and that only their own monitor knows of."""


class Gather:
    """Keeps in contact with a set of hosts, and runs one round at a time over them."""

    def __init__(
        self, table: HostTable, timing: Timing, world_size: int, call: Callable[[Host, wire.Call], None]
    ) -> None:
        self.contacts: dict[str, Contact] = {}
        self.round: Round | None = None
        """The round that is under way."""
        self._table = table
        self._timing = timing
        self._world_size = world_size
        self._call = call
        self._round_count = 0

    def set_hosts(self, hosts: Collection[str]) -> list[str]:
        """Sets the hosts to call, also for a round that is under way. Returns those that are new."""
        table = self._table
        now = self._timing.now()
        self.contacts = {host: self.contacts[host] for host in hosts if host in self.contacts}
        new = table.last_contacts(host for host in hosts if host not in self.contacts)
        for host, heard_at in new.items():
            self.contacts[host] = Contact(heard_at, now, table.ended.has_all(table.hosts[host]))
        if not self.contacts:
            self.round = None
        elif self.round:
            self.round.awaited.intersection_update(self.contacts)
            self.round.awaited.update(new.keys() - table.final_snapshots.keys())
            if new:
                self.round.progress_at = now
        return list(new)

    def send_heartbeats(self, hosts: Collection[str], *, is_coordinator: bool, may_be_late: bool) -> None:
        table = self._table
        lost = (host for host, silence in self.silences() if silence >= self._timing.unreachable_after)
        state = table.state(to_ranges(sorted(rank for host in lost for rank in table.hosts[host].ranks)))
        for host in hosts:
            offset = self.contacts[host].offset
            sent_at = self._timing.clock()
            heartbeat = wire.Heartbeat(table.here, sent_at, offset, state, is_coordinator, may_be_late)
            self._call(table.hosts[host], heartbeat)

    def silences(self) -> Iterator[tuple[str, float]]:
        """Yields each host that has missed a heartbeat, with the seconds since it last answered.

        Hosts that have finished, and hosts that have never answered, do not count.
        """
        table = self._table
        now = self._timing.now()
        for host, contact in self.contacts.items():
            is_late = now - contact.heard_at > self._timing.late_after
            if is_late and not contact.is_over and table.heard.has_any(table.hosts[host]):
                yield host, now - contact.heard_at

    def overdue_hosts(self) -> list[str]:
        """The hosts that are about to be marked as silent, or have been."""
        now = self._timing.now()
        margin = REPLY_TIMEOUT / 2
        awaited = self.round.awaited if self.round and now > self.round.progress_at + margin else ()
        heard_since = now - self._timing.heartbeat_interval - margin
        return [
            host
            for host, contact in self.contacts.items()
            if not contact.is_over and (host in awaited or contact.heard_at < heard_since)
        ]

    def note_ended_hosts(self) -> None:
        """Takes over what another monitor has said about the hosts that have finished."""
        for host, contact in self.contacts.items():
            contact.is_over |= self._table.ended.has_all(self._table.hosts[host])

    def is_starting(self, host: str) -> bool:
        """Whether a host's monitor has never answered, but may only have been slow to start."""
        table = self._table
        is_new = self._timing.now() < table.known_at[host] + _STARTUP_TIMEOUT
        return is_new and table.hosts[host].port > 0 and not table.heard.has_any(table.hosts[host])

    def has_nothing_to_wait_for(self) -> bool:
        """Whether each host has finished, is gone, has been silent for too long, or was never reached."""
        table = self._table
        now = self._timing.now()

        def may_answer(host: str, contact: Contact) -> bool:
            if table.heard.has_any(table.hosts[host]):
                return not table.is_gone(host) and now < contact.heard_at + self._timing.exit_timeout
            return self.is_starting(host) or now < contact.first_called_at + REPLY_TIMEOUT

        return all(
            contact.is_over or not may_answer(host, contact) for host, contact in self.contacts.items()
        )

    def on_heartbeat_reply(self, host: str, reply: wire.HeartbeatReply) -> None:
        table = self._table
        contact = self.contacts.get(host)
        if contact is None or reply.host.id != host or reply.sent_at > self._timing.clock():
            return
        known = table.add(reply.host)
        if known is None:
            return
        if reply.coordinator:
            table.add(reply.coordinator)
        if reply.state:
            table.merge(reply.state, from_coordinator=False)
        table.heard.add(known.ranks)
        self._update_offset(contact, reply.sent_at, reply.answered_at)
        contact.heard_at = self._timing.now()
        contact.is_over = reply.is_over
        contact.stored_ranks = reply.stored_ranks
        if not reply.is_over:
            table.final_snapshots.pop(host, None)
        round = self.round
        if round and host not in round.answered:
            # Messages keep their order, so the reply to a later heartbeat shows that a request was lost.
            request_was_lost = reply.sent_at > contact.asked_at
            if request_was_lost or host not in round.awaited:
                self._request_snapshots(host, round)

    def _update_offset(self, contact: Contact, sent_at: float, answered_at: float) -> bool:
        """Refines a host's offset with a round trip that ends now. Returns whether the old offset held."""
        now = self._timing.clock()
        newer = Offset.of_round_trip(sent_at, answered_at, now)
        narrowed = contact.offset and contact.offset.narrowed(newer, now - contact.measured_at)
        contact.offset = narrowed or newer
        contact.measured_at = now
        return narrowed is not None

    def begin_round(self, history: int, detailed_groups: frozenset[str]) -> None:
        """Asks the hosts for snapshots. One that is known to be silent is not, so that it delays no round."""
        self._round_count += 1
        now = self._timing.now()
        self.round = Round(self._round_count, history, detailed_groups, self._timing.clock(), now)
        for host, contact in self.contacts.items():
            contact.asked_at = -math.inf
            answer_due_at = max(contact.heard_at + self._timing.heartbeat_interval, contact.first_called_at)
            if now < answer_due_at + REPLY_TIMEOUT or self.is_starting(host):
                self._request_snapshots(host, self.round)

    def _request_snapshots(self, host: str, round: Round) -> None:
        if host in self._table.final_snapshots:
            return
        round.awaited.add(host)
        contact = self.contacts[host]
        if contact.offset:  # Otherwise it is asked when its first heartbeat reply has given the offset.
            contact.asked_at = self._timing.clock()
            request = wire.SnapshotRequest(round.number, contact.offset, round.history, round.detailed_groups)
            self._call(self._table.hosts[host], request)

    def on_snapshot_reply(self, host: str, reply: wire.SnapshotReply) -> None:
        table = self._table
        contact = self.contacts.get(host)
        ranks = unpack(reply.packed, self._world_size)
        if contact is None or ranks is None:
            return
        if any(table.host_of.get(rank.rank, host) != host for rank in ranks):
            return
        round = self.round
        is_awaited = (
            round is not None
            and reply.round == round.number
            and host in round.awaited
            and contact.asked_at > -math.inf
        )
        if round and is_awaited and not self._update_offset(contact, contact.asked_at, reply.answered_at):
            self._request_snapshots(host, round)  # Its times were moved by an offset that no longer holds.
            return
        contact.heard_at = self._timing.now()
        contact.ranks = ranks
        contact.is_over = reply.is_over
        if reply.is_over:
            table.final_snapshots[host] = ranks
            table.ended.add(rank.rank for rank in ranks)
        if round and (is_awaited or reply.is_over):
            round.awaited.discard(host)
            round.answered.add(host)
            round.inspected.update(reply.inspected)
            round.unlisted_ranks.update({rank.rank: host for rank in ranks if rank.rank not in table.host_of})
            round.progress_at = contact.heard_at

    def finish_round(self) -> tuple[Round, JobSnapshot] | None:
        """Ends the round and returns its snapshot, or returns None while a host is worth waiting for."""
        round = self.round
        now = self._timing.now()
        if round is None:
            return None
        # Counted from the last reply, so that a large job, whose replies take long to read, loses none.
        if now < round.progress_at + REPLY_TIMEOUT and not all(map(self._table.is_gone, round.awaited)):
            return None
        if any(map(self.is_starting, round.awaited)):
            return None
        self.round = None
        by_rank: dict[int, RankSnapshot] = {}
        for host, contact in self.contacts.items():
            if host in round.answered:
                known = contact.ranks
            else:
                known = self._table.final_snapshots.get(host) or self._last_known(host, now)
            by_rank.update({rank.rank: rank for rank in known})
        self._mark_deaths(by_rank)
        ranks = tuple(map(by_rank.__getitem__, sorted(by_rank)))
        # The snapshot is dated at the round's start, before any rank was read. With a later date, a rule
        # that gives ranks time to act could count time in which nobody was looking.
        return round, JobSnapshot(self._world_size, round.began_at, ranks)

    def _mark_deaths(self, ranks: dict[int, RankSnapshot]) -> None:
        """Marks the silent ranks of each host that is gone as dead, if the other ranks' calls bear it out."""
        table = self._table
        for host, port in table.ports.items():
            contact = self.contacts.get(host)
            if contact is None or not table.is_gone(host):
                continue
            own = [ranks[rank] for rank in table.hosts[host].ranks if rank in ranks and ranks[rank].silence]
            refused_since = port.since if port.state is PortState.REFUSED else None
            if contact.died_at == port.since or calls_confirm_death(ranks.values(), own, refused_since):
                contact.died_at = port.since
                ranks.update((rank.rank, as_dead(rank, port.since)) for rank in own)

    def _last_known(self, host_id: str, now: float) -> tuple[RankSnapshot, ...]:
        """Snapshots for a host that has not answered: what it last sent, marked with its silence."""
        host = self._table.hosts[host_id]
        contact = self.contacts[host_id]
        ranks = {rank: RankSnapshot(rank, host.name, has_ledger=False) for rank in host.ranks}
        if contact.is_over:  # Its final snapshots were lost with an earlier coordinator.
            contact.assumed_exit_at = contact.assumed_exit_at or self._timing.clock()
            departure = Departure(contact.assumed_exit_at, "exited")
            return tuple(replace(rank, left=departure) for rank in ranks.values())
        ranks.update(
            (rank.rank, rank) for rank in contact.ranks or self._table.last_snapshots.get(host_id, ())
        )
        limit = None if math.isinf(self._timing.unreachable_after) else self._timing.unreachable_after
        seconds = now - contact.heard_at
        is_port_open = host_id in self._table.ports and not self._table.is_gone(host_id)
        silence = Silence(
            seconds,
            limit,
            ever_heard=self._table.heard.has_any(host),
            monitor_may_return=is_port_open and seconds < self._timing.replacement_time,
            kernel_answered=host_id in self._table.ports,
        )
        # Or a host that the scheduler has ended a moment before this one would be blamed for that.
        signal = Signal("SIGTERM", self._table.stopped_at) if self._table.stopped.has_any(host) else None
        return tuple(replace(rank, silence=silence, signal=rank.signal or signal) for rank in ranks.values())
