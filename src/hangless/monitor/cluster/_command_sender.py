"""Sends the coordinator's commands, so that its own host is the last to get a verdict.

A rank may end as soon as it has its verdict, and its end may be the end of the monitor too. What ZeroMQ has
not sent by then is lost. The other hosts would see only a rank that has died, and would blame it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from hangless.monitor._hosts import Host
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._timing import REPLY_TIMEOUT, Timing


class CommandSender:
    """Sends other hosts their commands at once, and holds back a verdict for this host until they have it."""

    def __init__(self, here: Host, timing: Timing, call: Callable[[Host, wire.Call], None]) -> None:
        self._here = here
        self._timing = timing
        self._call = call
        # All of this host's commands wait, to keep their order: a later one may let a rank end.
        self._own: list[wire.Commands] = []
        # The hosts that were sent a verdict for their ranks, and have yet to answer with `Delivered`.
        self._awaited: set[str] = set()
        self._deadline = math.inf

    @property
    def is_holding(self) -> bool:
        """Whether `poll` has work left, and should be called again soon."""
        return bool(self._own)

    def send(self, host: Host, commands: wire.Commands) -> None:
        """Sends commands. Those for this host go with the next `poll` at the earliest."""
        if host.id == self._here.id:
            self._own.append(commands)
            return
        if commands.fails_groups:
            self._awaited.add(host.id)
            self._deadline = min(self._deadline, self._timing.now() + REPLY_TIMEOUT)
        self._call(host, commands)

    def on_delivered(self, host: str) -> None:
        """Takes a host's answer.

        It cannot be taken for the answer to later commands. Those follow the host's reply in a later round,
        and messages keep their order.
        """
        self._awaited.discard(host)
        self.poll()  # At once, since the next round may send a host the same verdict again.

    def poll(self) -> None:
        """Passes on this host's commands, unless they have a verdict for which other hosts are awaited."""
        is_waiting = bool(self._awaited) and self._timing.now() < self._deadline
        if not (is_waiting and any(commands.fails_groups for commands in self._own)):
            self.flush()

    def flush(self) -> None:
        """Passes on this host's commands without waiting for anyone."""
        for commands in self._own:
            self._call(self._here, commands)
        self._own.clear()
        self._awaited.clear()
        self._deadline = math.inf
