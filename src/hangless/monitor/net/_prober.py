"""Finds out why a host is silent, by asking its kernel for a connection to its monitor's port.

Every rank of a host keeps that port open, as its monitor does. So the kernel accepts the connection while
any of them lives, even if the monitor is stuck or dead, and refuses it once they have all ended.
"""

from __future__ import annotations

import errno
import select
import socket
from collections.abc import Collection
from dataclasses import dataclass

from hangless.monitor.net._host_table import HostTable, PortState
from hangless.monitor.net._timing import Timing
from hangless.system._addresses import family_of

# The pause between two probes of a host is a quarter of the time since the first, within these limits.
_MIN_PROBE_INTERVAL = 0.05
_MAX_PROBE_INTERVAL = 1.0
# A probe that has no answer after this long gets none.
_PROBE_TIMEOUT = 1.0
# Most answers come within this time, during which the monitor looks for them often.
_USUAL_ANSWER_TIME = 0.1
# A coordinator that was busy may find thousands of hosts late at once. The rest wait for their turn.
_MAX_OPEN_PROBES = 256


@dataclass
class _Suspect:
    """A host that may have stopped answering."""

    since: float
    probe_due_at: float
    has_hung_up: bool = False
    """It has closed its connection, and has accepted no probe since."""
    probe: socket.socket | None = None
    probed_at: float = 0.0


class Prober:
    """Probes the hosts that are late or have hung up, and keeps the results in `HostTable.ports`."""

    def __init__(self, table: HostTable, timing: Timing) -> None:
        self._table = table
        self._timing = timing
        self._suspects: dict[str, _Suspect] = {}

    @property
    def is_busy(self) -> bool:
        """Whether `poll` should be called again soon."""
        now = self._timing.now()
        return any(
            now < each.probed_at + _USUAL_ANSWER_TIME if each.probe else now < each.since + _PROBE_TIMEOUT
            for each in self._suspects.values()
        )

    def on_hang_up(self, host: str) -> None:
        """Takes the news that a host which was answering has closed its connection."""
        self.suspect([host])
        if host in self._suspects:
            self._suspects[host].has_hung_up = True

    def suspect(self, hosts: Collection[str]) -> None:
        """Begins to probe these hosts. One that has never answered may be behind a firewall, and is not."""
        table = self._table
        now = self._timing.now()
        for host in map(table.hosts.__getitem__, hosts):
            if host.id != table.here.id and host.port and table.heard.has_any(host):
                self._suspects.setdefault(host.id, _Suspect(now, now))

    def clear(self, host: str) -> None:
        """Forgets all about a host's port, because its monitor has been heard."""
        self._table.ports.pop(host, None)
        suspect = self._suspects.pop(host, None)
        if suspect and suspect.probe:
            suspect.probe.close()

    def poll(self) -> bool:
        """Starts and reads probes. Returns whether some host has just turned out to be gone."""
        now = self._timing.now()
        room = _MAX_OPEN_PROBES - sum(each.probe is not None for each in self._suspects.values())
        has_news = False
        for host, suspect in self._suspects.items():
            was_gone = self._table.is_gone(host)
            if suspect.probe:
                error = _result_of(suspect.probe)
                if error is not None or now > suspect.probed_at + _PROBE_TIMEOUT:
                    self._on_result(host, suspect, errno.ETIMEDOUT if error is None else error)
            elif now >= suspect.probe_due_at and room > 0:
                room -= 1
                self._start_probe(host, suspect)
            has_news |= self._table.is_gone(host) and not was_gone
        return has_news

    def _start_probe(self, host_id: str, suspect: _Suspect) -> None:
        host = self._table.hosts[host_id]
        suspect.probed_at = self._timing.now()
        try:
            suspect.probe = socket.socket(family_of(host.address), socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            error = suspect.probe.connect_ex((host.address, host.port))
        except OSError:  # A lack of descriptors here says nothing about that host.
            suspect.has_hung_up = False
            error = errno.ETIMEDOUT
        if error != errno.EINPROGRESS:
            self._on_result(host_id, suspect, error)

    def _on_result(self, host: str, suspect: _Suspect, error: int) -> None:
        now = self._timing.now()
        if suspect.probe:
            suspect.probe.close()
            suspect.probe = None
        pause = min(max((now - suspect.since) / 4, _MIN_PROBE_INTERVAL), _MAX_PROBE_INTERVAL)
        suspect.probe_due_at = now + pause
        if error == 0:
            suspect.has_hung_up = False
            self._table.set_port(host, PortState.OPEN)
        elif error == errno.ECONNREFUSED:
            self._table.set_port(host, PortState.REFUSED)
        elif suspect.has_hung_up:
            self._table.set_port(host, PortState.VANISHED)
        elif not self._table.is_gone(host):  # A container's network may be removed after it has refused.
            self._table.ports.pop(host, None)


def _result_of(probe: socket.socket) -> int | None:
    """0 if the connection was accepted, an errno if it failed, and None while that is open."""
    writable = select.poll()
    writable.register(probe, select.POLLOUT)
    return probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if writable.poll(0) else None
