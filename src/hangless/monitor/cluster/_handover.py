"""Copies the final snapshots of hosts that have finished to the host that would coordinate next.

A host that has finished may be taken away, and so may the coordinator's. With a copy, the next coordinator
can still say how those ranks ended. For the same reason, a rank that leaves the coordinator's own host waits
until that host's snapshots are there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice

from hangless.monitor._hosts import Host
from hangless.monitor.cluster._gather import Gather
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._clocks import Offset, translate
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._packing import Packer, unpack
from hangless.monitor.net._rank_ranges import from_ranges

# The rest follow with later heartbeats, since a connection queues only so many messages.
_MAX_HOSTS_AT_ONCE = 64


def send_final_snapshots(
    finished: Iterable[str], table: HostTable, gather: Gather, call: Callable[[Host, wire.Call], None]
) -> None:
    """Sends the next coordinator the snapshots of those finished hosts that it does not have yet."""
    found = _next_coordinator(table, gather)
    if found is None:
        return
    successor, offset = found
    stored = set(from_ranges(gather.contacts[successor].stored_ranks))
    missing = (host for host in finished if stored.isdisjoint(table.hosts[host].ranks))
    for host in islice(missing, _MAX_HOSTS_AT_ONCE):
        packed = Packer().pack(translate(rank, offset) for rank in table.final_snapshots[host])
        call(table.hosts[successor], wire.FinalSnapshots(table.hosts[host], packed))


class OwnHandover:
    """Sends the next coordinator the snapshots of the coordinator's own host, when a rank there leaves."""

    def __init__(self, table: HostTable, gather: Gather, call: Callable[[Host, wire.Call], None]) -> None:
        self.receipt = 0
        """The receipt that the latest snapshots of this host ask for."""
        self._table = table
        self._gather = gather
        self._call = call
        self._last_sent = ("", 0)  # To which host, and for which receipt.

    def send(self) -> bool:
        """Sends them unless they are on their way. Returns False if no host is left that needs them."""
        table = self._table
        found = _next_coordinator(table, self._gather)
        if found is None:
            return _awaits_first_answer(table, self._gather)
        successor, offset = found
        if self.receipt and self._last_sent != (successor, self.receipt):
            self._last_sent = successor, self.receipt
            own = self._gather.contacts[table.here.id]
            packed = Packer().pack(translate(rank, offset) for rank in own.ranks)
            message = wire.FinalSnapshots(table.here, packed, own.is_over, self.receipt)
            self._call(table.hosts[successor], message)
        return True


def _awaits_first_answer(table: HostTable, gather: Gather) -> bool:
    """Whether another host that may still run ranks has yet to answer this monitor.

    A host can count as heard before that, through its own calls. Only an answer gives its clock's offset.
    """
    silent = dict(gather.silences())
    return any(
        gather.is_starting(host) or table.heard.has_any(table.hosts[host])
        for host, contact in gather.contacts.items()
        if not (host == table.here.id or contact.offset or contact.is_over)
        and not (host in silent or table.is_gone(host))
    )


def _next_coordinator(table: HostTable, gather: Gather) -> tuple[str, Offset] | None:
    """The first other host that answers and still runs ranks, with the offset from our clock to its."""
    silent = dict(gather.silences())
    for host in table.order():
        if host == table.here.id or host in silent or table.is_gone(host):
            continue
        contact = gather.contacts.get(host)
        if contact and contact.offset and not contact.is_over:
            return host, contact.offset.reversed()
    return None


def store_final_snapshots(message: wire.FinalSnapshots, table: HostTable, world_size: int) -> None:
    """Keeps snapshots that the coordinator has sent, unless they contradict what this host knows."""
    host = message.host.id
    ranks = unpack(message.packed, world_size)
    if ranks is None or host == table.here.id:
        return
    has_foreign_rank = any(table.host_of.get(rank.rank, host) != host for rank in ranks)
    if has_foreign_rank or not table.add(message.host):
        return
    if message.is_over:
        table.final_snapshots[host] = ranks
        table.ended.add(rank.rank for rank in ranks)
    else:
        table.last_snapshots[host] = ranks
