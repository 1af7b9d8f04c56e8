"""Sends the coordinator's commands, so that its own ranks are the last to get any on which they may end.

A rank's end may be the end of the monitor too, and what ZeroMQ has not sent by then is lost. The other hosts
would see only a rank that has died, and would blame it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from hangless.monitor._hosts import Host
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._timing import REPLY_TIMEOUT, Timing


class CommandSender:
    """Sends other hosts their commands at once, and holds this host's back until those have arrived."""

    def __init__(self, table: HostTable, timing: Timing, call: Callable[[Host, wire.Call], None]) -> None:
        self._table = table
        self._timing = timing
        self._call = call
        # Later commands for this host wait behind those that are held, to keep their order.
        self._own: list[wire.Commands] = []
        # The hosts that have yet to answer with `Delivered`.
        self._awaited: set[str] = set()
        self._deadline = math.inf

    @property
    def is_holding(self) -> bool:
        """Whether `poll` has work left, and should be called again soon."""
        return bool(self._own)

    def send(self, host: Host, commands: wire.Commands) -> None:
        """Sends commands. Those for this host go with the next `poll` at the earliest."""
        if host.id == self._table.here.id:
            self._own.append(commands)
            return
        if commands.may_end_ranks:
            self._awaited.add(host.id)
            self._deadline = min(self._deadline, self._timing.now() + REPLY_TIMEOUT)
        self._call(host, commands)

    def on_delivered(self, host: str) -> None:
        """Takes a host's answer. Only from a host that has missed a round can it be to earlier commands."""
        self._awaited.discard(host)
        self.poll()  # At once, since the next round may send a host the same commands again.

    def poll(self) -> None:
        """Passes on this host's commands, unless they may end a rank while another host is still awaited."""
        must_hold = (
            any(commands.may_end_ranks for commands in self._own)
            and any(map(self._has_ranks_left, self._awaited))
            and self._timing.now() < self._deadline
        )
        if not must_hold:
            self.flush()

    def flush(self) -> None:
        """Passes on this host's commands without waiting for anyone."""
        for commands in self._own:
            self._call(self._table.here, commands)
        self._own.clear()
        self._awaited.clear()
        self._deadline = math.inf

    def _has_ranks_left(self, host: str) -> bool:
        return host not in self._table.final_snapshots and not self._table.is_gone(host)
