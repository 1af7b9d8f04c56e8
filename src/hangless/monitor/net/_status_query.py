"""How to ask a job's monitor for the snapshots of all its hosts, and the messages that this takes.

`hangless status` asks, and so does the monitor of another job that shares a process with this one.
"""

from __future__ import annotations

import contextlib
import select
import socket
from collections.abc import Iterator

from msgspec import Struct

from hangless.monitor import _protocol as protocol
from hangless.monitor.net._clocks import Offset, translate
from hangless.monitor.net._packing import Packed, unpack
from hangless.record._snapshot import Departure, JobSnapshot, RankSnapshot, Silence
from hangless.system import _unix_socket as unix_socket
from hangless.system._addresses import local_address


class StatusRequest(protocol.Message, frozen=True, tag="Visit"):
    """A client asks for the job's snapshots. It gets an `Ack` at once, and later a `StatusReply`."""

    stacks: bool = False


class HostStatus(Struct, frozen=True):
    """One host's part of a `StatusReply`."""

    packed: Packed | None
    """None if the host did not answer. The client unpacks it, which would hold up a large job's monitor."""
    offset: Offset = Offset(0.0, 0.0)
    """From that host's clock to the clock of the monitor that replies."""
    host: str = ""
    ranks: tuple[int, ...] = ()
    has_finished: bool = False


class StatusReply(protocol.Message, frozen=True, tag="Sight"):
    """The snapshots of all hosts. The first part is that of the monitor that replies."""

    now: float
    parts: tuple[HostStatus, ...]


def status_address(job: str) -> str:
    """The socket's address. It is made from the job's name, since a client does not have the secret."""
    return local_address(job, "status")


def ask_monitor(job: str, *, stacks: bool, ack_timeout: float, reply_timeout: float) -> StatusReply | None:
    """The reply of the job's monitor on this host. None if there is none, or it does not answer in time."""
    connection = unix_socket.connect(status_address(job))
    if connection is None:
        return None
    with connection, contextlib.suppress(EOFError):
        unix_socket.send(connection, StatusRequest(stacks))
        if _receive(connection, protocol.Ack, ack_timeout):
            reply = _receive(connection, StatusReply, reply_timeout)
            return reply if isinstance(reply, StatusReply) else None
    return None


def _receive(connection: socket.socket, expected: type[protocol.Message], seconds: float) -> object:
    """Waits up to `seconds` for a message, and returns it or None."""
    waiting = select.poll()
    waiting.register(connection, select.POLLIN)
    waiting.poll(seconds * 1000)
    received = unix_socket.receive(connection, expected)
    return received[0] if received else None


def snapshot_of(reply: StatusReply, world_size: int, *, for_proofs: bool) -> JobSnapshot:
    """The reply as one snapshot, on this host's clock.

    Times from other hosts are the likeliest ones. With `for_proofs`, they are those that prove the least.
    """
    ranks = [rank for part in reply.parts for rank in _ranks_of(part, world_size, for_proofs)]
    return JobSnapshot(world_size, reply.now, tuple(sorted(ranks, key=lambda rank: rank.rank)))


def _ranks_of(part: HostStatus, world_size: int, for_proofs: bool) -> Iterator[RankSnapshot]:
    """One host's ranks, or placeholders if that host sent no readable snapshot."""
    ranks = None if part.packed is None else unpack(part.packed, world_size)
    if ranks is None:
        left = Departure(0.0, "exited") if part.has_finished else None
        silence = None if left else Silence(0.0, ever_heard=False)
        return (
            RankSnapshot(rank, part.host, has_ledger=False, left=left, silence=silence) for rank in part.ranks
        )
    middle = (part.offset.least + part.offset.most) / 2
    offset = part.offset if for_proofs else Offset(middle, middle)
    return (translate(rank, offset) if offset.least or offset.most else rank for rank in ranks)
