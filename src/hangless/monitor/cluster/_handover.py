"""Passes on the last snapshots of hosts that have finished, so that they outlive the hub's host."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice

from hangless.monitor._hosts import Host
from hangless.monitor.cluster._gather import Gather
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._clocks import translate
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._packing import Packer, unpack
from hangless.monitor.net._rank_ranges import from_runs

_MOST_AT_ONCE = 64


def send_final_snapshots(
    finished: Iterable[str], roster: HostTable, survey: Gather, call: Callable[[Host, wire.Call], None]
) -> None:
    """The heir is the first other host that still runs ranks, since that would be the next hub."""
    silent = dict(survey.silences())
    for heir in roster.order():
        contact = survey.contacts.get(heir)
        if (
            heir != roster.here.id
            and heir not in silent
            and contact
            and contact.offset
            and not contact.is_over
        ):
            break
    else:
        return
    kept, offset = set(from_runs(contact.kept)), contact.offset.reversed()
    lacking = (host for host in finished if kept.isdisjoint(roster.hosts[host].ranks))
    for host in islice(lacking, _MOST_AT_ONCE):
        packed = Packer().pack(translate(rank, offset) for rank in roster.finals[host])
        call(roster.hosts[heir], wire.FinalSnapshots(roster.hosts[host], packed))


def store_final_snapshots(legacy: wire.FinalSnapshots, roster: HostTable, world_size: int) -> None:
    ranks, host = unpack(legacy.packed, world_size), legacy.host.id
    if (
        ranks is None
        or host == roster.here.id
        or any(roster.host_of.get(r.rank, host) != host for r in ranks)
    ):
        return
    if roster.add(legacy.host):
        roster.finals[host] = ranks
        roster.ended.add(rank.rank for rank in ranks)
