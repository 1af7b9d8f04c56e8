"""A rank's side of a shrink: it asks the arbiter to be in the new group, and waits to hear who else is."""

from __future__ import annotations

import select
import socket
import time
from collections.abc import Sequence
from typing import Any

from torch.distributed import DistBackendError

from hangless.diagnosis._text import clean, ranks, seconds
from hangless.monitor import _protocol as protocol
from hangless.monitor.local._observer import MAX_COUNTED_GAP
from hangless.rank._supervised import SupervisedGroup
from hangless.system import _unix_socket as unix_socket

# Between two tries to reach a monitor that is being restarted.
_RECONNECT_INTERVAL = 0.05
# The arbiter decides by the group's timeout. This long after that, the rank gives the shrink up.
_ARBITER_TIMEOUT = 5.0
_Answer = protocol.Admitted | protocol.LeftOut | protocol.NoArbiter


def agree_on_survivors(
    group: SupervisedGroup, timeout: float, exclude: Sequence[int], me: protocol.Peer
) -> tuple[protocol.Admitted, int | None]:
    """Returns the new group's members, and its memory if they share a host. Raises if this rank is not one.

    `me` is this rank with the ports that it offers, in case the survivors are on several hosts.
    """
    context = group.context
    membership = group.membership
    request = protocol.Join(membership.key, membership.members, me, tuple(exclude), timeout)
    answer, fds = _ask(context.address("monitor"), request, timeout + _ARBITER_TIMEOUT)
    if isinstance(answer, protocol.LeftOut):
        rest = f"The group went on with {ranks(answer.members)}." if answer.members else "No rank is left."
        raise DistBackendError(
            f"hangless: {ranks([context.rank])} was left out when group {group.label} shrank: "
            f"{answer.reason}. {rest} Make no more calls on that group."
        )
    if isinstance(answer, protocol.NoArbiter):
        host = f"{clean(answer.host, 64)}, the host" if answer.host else "the host"
        raise DistBackendError(
            f"hangless: group {group.label} cannot shrink: its arbiter is the monitor on {host} of its first "
            f"rank ({membership.members[0]}), which has not answered for {seconds(answer.seconds)}. "
            "No other may decide, or each side of a partition could go on alone. "
            "Check that host, or start the job again."
        )
    # Survivors that are all on this host, and so have pids, must also have got their memory.
    if answer is None or (not fds and all(peer.pid for peer in answer.peers)):
        raise DistBackendError(
            f"hangless: group {group.label} cannot shrink: the monitor does not answer. "
            "Check that this host can still start processes, and start the job again."
        )
    group.note_successors(tuple(peer.rank for peer in answer.peers))
    return answer, fds[0] if fds else None


def _ask(address: str, request: protocol.Join, time_left: float) -> tuple[Any, list[int]]:
    """Sends the request to this host's monitor. Returns the answer, if any, and its descriptors.

    Closing the connection withdraws the request. If the monitor is lost, the watchdog starts another, which
    is asked again.
    """
    connection: socket.socket | None = None
    try:
        while time_left > 0:
            began = time.monotonic()
            sources = select.poll()
            if connection is None and (connection := unix_socket.connect(address)):
                unix_socket.send(connection, request)
            if connection:
                sources.register(connection, select.POLLIN)
            if sources.poll(_RECONNECT_INTERVAL * 1000) and connection:
                try:
                    if received := unix_socket.receive(connection, _Answer):
                        return received
                except EOFError:
                    connection.close()
                    connection = None
            # A long gap means that this process was suspended, which counts toward no deadline.
            time_left -= min(time.monotonic() - began, MAX_COUNTED_GAP)
        return None, []
    finally:
        if connection:
            connection.close()
