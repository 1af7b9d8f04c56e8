"""What ranks and their monitor say to each other, and the local sockets that carry it."""

from __future__ import annotations

import hashlib
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, msgpack

from hangless import _native
from hangless.monitor._hosts import Network
from hangless.record._snapshot import Stacks
from hangless.record._verdict import Verdict

LARGEST_MESSAGE = 128 * 1024
# Stands for a larger message, which is in the last descriptor. No MessagePack begins with this byte.
_IN_A_FILE = b"\xc1"


class Message(Struct, frozen=True, omit_defaults=True):
    """The base of all messages.

    A message's tag is what goes over the socket. It stays when its class is renamed, because
    `hangless status` may be of another release than the monitor that it asks.
    """


class JobInfo(Message, frozen=True, tag="JobInfo"):
    name: str
    world_size: int
    ledger_folder: str | None
    report_folder: str | None
    quiet: bool = False
    """The program has turned the `hangless` logger's warnings off."""
    launcher_speaks: bool = False
    """`hangless run` prints the verdict that has ended a rank."""


class Peer(Message, frozen=True, tag="Peer"):
    """Enough to find a rank's process, and its ledger even if that is not a file."""

    rank: int
    pid: int
    started: int
    ledger_fd: int = -1
    store_port: int = 0
    monitor_port: int = 0
    """In a shrink across hosts: where the rank offers a store, and a socket for a new job's monitor."""


class Hello(Message, frozen=True, tag="Hello"):
    """Comes with the rank's ledger, the file that its stack is dumped to, and its pidfd if it has one."""

    rank: int
    peers: tuple[Peer, ...]


class Networked(Message, frozen=True, tag="Networked"):
    """The job has other hosts. From one rank, this comes with the socket on which they will call."""

    network: Network


class Look(Message, frozen=True, tag="Look"):
    """Something here may need a verdict. The answer is `Heard`."""

    alarmed: bool = True
    """If not, a call has only been waiting for a while."""


class Inspected(Message, frozen=True, tag="Inspected"):
    stacks: Stacks


class Heard(Message, frozen=True, tag="Heard"):
    excusing: bool = False
    """A verdict may rightly be late: some rank has used `grace`, or a silent host may yet answer."""


class Gone(Message, frozen=True, tag="Gone"):
    rank: int


class Fail(Message, frozen=True, tag="Fail"):
    verdict: Verdict
    groups: tuple[str, ...]
    completed: int = -1
    """The last collective that any member has finished. What the others need for it is on its way."""


class Inspect(Message, frozen=True, tag="Inspect"):
    pass


class Log(Message, frozen=True, tag="Log"):
    text: str


class Join(Message, frozen=True, tag="Join"):
    """A rank wants to be in a group after its shrink. Sent on a connection of its own."""

    group: str
    members: tuple[int, ...]
    me: Peer
    exclude: tuple[int, ...]
    timeout: float

    @property
    def rank(self) -> int:
        return self.me.rank


class Admitted(Message, frozen=True, tag="Admitted"):
    """Comes with the new group's memory, if that is on one host."""

    peers: tuple[Peer, ...]
    """Those on other hosts have only their rank and ports; their pid is 0."""
    job: str
    secret: str
    """For a new job, if the group needs one. Equal on all hosts."""


class LeftOut(Message, frozen=True, tag="LeftOut"):
    reason: str
    members: tuple[int, ...]


class NoArbiter(Message, frozen=True, tag="NoArbiter"):
    """The monitor that would decide the shrink does not answer."""

    host: str
    """Empty if it is not known."""
    seconds: float


FromRank = Hello | Networked | Look | Inspected | Join
FromMonitor = Heard | Gone | Fail | Inspect | Log


def address(secret: str, purpose: str) -> str:
    """In the abstract namespace, so that no file is left. Nobody without the secret can take it first."""
    return "\0hangless-" + hashlib.sha256(f"{secret}/{purpose}".encode()).hexdigest()[:32]


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def listen(name: str) -> socket.socket:
    listener = _new_socket()
    try:
        listener.setblocking(False)
        listener.bind(name)
        listener.listen(1024)
    except OSError:
        listener.close()
        raise
    return listener


def _if_ours(connection: socket.socket) -> socket.socket | None:
    """An abstract socket has no permissions, so each end checks who owns the other."""
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user == os.geteuid():
        return connection
    connection.close()
    return None


def connect(name: str) -> socket.socket | None:
    connection = _new_socket()
    connection.setblocking(False)
    if connection.connect_ex(name) == 0:
        return _if_ours(connection)
    connection.close()
    return None


def accept(listener: socket.socket) -> socket.socket | None:
    try:
        connection, _ = listener.accept()
    except BlockingIOError:
        return None
    connection.setblocking(False)
    return _if_ours(connection)


def send(connection: socket.socket, message: Message, fds: Sequence[int] = ()) -> bool:
    """Never blocks. False if the other end is gone, or has long stopped reading."""
    data = msgpack.encode(message)
    try:
        if len(data) <= LARGEST_MESSAGE:
            _send(connection, data, fds)
            return True
        with open(_native.memfd("hangless-message"), "wb") as file:
            file.write(data)
            file.flush()
            _send(connection, _IN_A_FILE, [*fds, file.fileno()])
    except OSError:
        return False
    return True


def _send(connection: socket.socket, data: bytes, fds: Sequence[int]) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
    connection.sendmsg([data], rights, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, expected: Any) -> tuple[Any, list[int]] | None:
    """The next message and its descriptors, or None for now. Raises EOFError once there will be no more."""
    try:
        data, extras, _, _ = connection.recvmsg(
            LARGEST_MESSAGE, socket.CMSG_SPACE(16), socket.MSG_CMSG_CLOEXEC
        )
    except BlockingIOError:
        return None
    except ConnectionResetError:  # It left messages unread. What it had sent is still here.
        return receive(connection, expected)
    except OSError as error:
        raise EOFError from error
    fds = [fd for _, _, packed in extras for (fd,) in struct.iter_unpack("i", packed)]
    if data == _IN_A_FILE and fds:
        with open(fds.pop(), "rb") as file:
            file.seek(0)
            data = file.read()
    try:
        return msgpack.decode(data, type=expected), fds
    except ValueError as error:
        for fd in fds:
            os.close(fd)
        raise EOFError from error
