"""Reads the other hosts for `hangless status`. This is apart from the coordinator's rounds.

A query has two phases. In the first, a few round trips to each host measure the offset of its clock, while
it collects any stacks. In the second, all hosts are read at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from hangless.monitor._hosts import Host
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._clocks import Offset
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._packing import Packed
from hangless.monitor.net._status_query import HostStatus
from hangless.monitor.net._timing import Timing
from hangless.monitor.status._local import LocalStatus

# The first trip also pays for the connection. The quickest trips bound the offset of the clocks.
_MIN_ROUND_TRIPS = 4
# A phase goes on without the missing hosts once no host has replied for this long, or at the latest after
# `_PHASE_TIMEOUT`. Both phases together must end before `hangless status` gives up on the monitor.
_REPLY_TIMEOUT = 1.5
_PHASE_TIMEOUT = 10.0
# How often a host that is still collecting stacks is asked again.
_POLL_INTERVAL = 0.05
# A request that has had no reply for this long is taken for lost, and sent again.
_RETRY_INTERVAL = 0.4


@dataclass
class _HostProgress:
    """How far the current query has come with one host."""

    host: Host
    next_request_at: float = -math.inf
    round_trips: int = 0
    offset: Offset | None = None
    """From its clock to ours. None until it has replied."""
    is_ready: bool = False
    """It has finished the first phase."""
    packed: Packed | None = None


class RemoteStatus:
    """Runs this host's query on the other hosts, and replies to theirs. See `OtherHosts` in `_server.py`."""

    def __init__(
        self,
        table: HostTable,
        timing: Timing,
        local_status: LocalStatus,
        call: Callable[[Host, wire.Call], None],
    ) -> None:
        self._table = table
        self._timing = timing
        self._local_status = local_status
        self._call = call
        self._hosts: dict[str, _HostProgress] = {}  # Empty between queries.
        self._query_id = ""
        self._with_stacks = False
        self._is_reading = False
        self._phase_began_at = 0.0
        self._progress_at = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._hosts)

    def reply_to(self, request: wire.HostStatusRequest) -> wire.HostStatusReply:
        """This host's reply in another host's query."""
        heard_at = self._timing.clock()
        local = self._local_status
        packed = local.read(request.query_id, with_stacks=request.stacks) if request.read else None
        is_ready = request.read or not request.stacks or local.collect_stacks(request.query_id)
        answered_at = self._timing.clock()
        return wire.HostStatusReply(
            request.query_id, request.sent_at, heard_at, answered_at, is_ready, packed
        )

    def begin(self, query_id: str, *, with_stacks: bool) -> None:
        here = self._table.here
        self._hosts = {
            host.id: _HostProgress(host) for host in self._table.hosts.values() if host.id != here.id
        }
        self._query_id = query_id
        self._with_stacks = with_stacks
        self._begin_phase(is_reading=False)

    def are_ready(self) -> bool:
        return self._poll_phase([each for each in self._hosts.values() if not each.is_ready])

    def begin_reading(self) -> None:
        self._begin_phase(is_reading=True)
        for progress in self._hosts.values():
            if progress.offset:
                self._send_request(progress)

    def take_parts(self) -> list[HostStatus] | None:
        awaited = [each for each in self._hosts.values() if each.offset and each.packed is None]
        if not self._poll_phase(awaited):
            return None
        hosts, self._hosts = self._hosts, {}
        return [
            HostStatus(
                packed=each.packed,
                offset=each.offset or Offset(0.0, 0.0),
                host=each.host.name,
                ranks=each.host.ranks,
                has_finished=self._table.ended.has_all(each.host),
            )
            for each in hosts.values()
        ]

    def _begin_phase(self, *, is_reading: bool) -> None:
        self._is_reading = is_reading
        self._phase_began_at = self._timing.now()
        self._progress_at = self._phase_began_at

    def _poll_phase(self, awaited: list[_HostProgress]) -> bool:
        """Asks the awaited hosts again when that is due. Returns whether the phase is over."""
        now = self._timing.now()
        deadline = min(self._progress_at + _REPLY_TIMEOUT, self._phase_began_at + _PHASE_TIMEOUT)
        if not awaited or now > deadline:
            return True
        for progress in awaited:
            if now >= progress.next_request_at:
                self._send_request(progress)
        return False

    def _send_request(self, progress: _HostProgress) -> None:
        # The channel closes a connection that is unused for three heartbeat intervals, so retry sooner.
        delay = min(_RETRY_INTERVAL, 2 * self._timing.heartbeat_interval)
        progress.next_request_at = self._timing.now() + delay
        request = wire.HostStatusRequest(
            self._query_id, self._timing.clock(), self._with_stacks, self._is_reading
        )
        self._call(progress.host, request)

    def on_reply(self, host: str, reply: wire.HostStatusReply) -> None:
        progress = self._hosts.get(host)
        if progress is None or reply.query_id != self._query_id:
            return
        newer = Offset(reply.sent_at - reply.heard_at, self._timing.clock() - reply.answered_at)
        now = self._timing.now()
        narrowed = progress.offset and progress.offset.narrowed(newer, max(0.0, now - self._progress_at))
        progress.offset = narrowed or newer
        progress.round_trips += 1
        self._progress_at = now
        if reply.packed is not None:
            progress.packed = reply.packed
        elif not self._is_reading:
            progress.is_ready = reply.is_ready and progress.round_trips >= _MIN_ROUND_TRIPS
            progress.next_request_at = now if reply.is_ready else now + _POLL_INTERVAL
