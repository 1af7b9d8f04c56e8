"""Local sockets that carry whole messages and descriptors between processes of one user.

The standard library does not do this job:
- `socket.send_fds` and `socket.recv_fds` accept `flags` but do not pass them on (see their source in
  Python 3.11 and 3.12). Without MSG_CMSG_CLOEXEC, a program that the user's code starts would inherit
  a group's shared memory and keep it allocated. Without MSG_NOSIGNAL, POSIX lets a send to a lost
  monitor raise SIGPIPE in a healthy rank.
- `multiprocessing.connection` blocks until a whole message has been written to or read from a stream.
  One frozen rank would hang the monitor, and a frozen monitor every watchdog.
"""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, msgpack

from hangless import _native

# A packet must fit into the socket's buffer. A larger message travels in a memory file instead.
MAX_MESSAGE_BYTES = 128 * 1024
# The packet that stands for such a message, whose file is its last descriptor. No MessagePack begins so.
_IN_A_FILE = b"\xc1"
# A message carries at most this many descriptors, each a C int.
_MAX_FDS = 4
_FD = struct.Struct("i")
# What SO_PEERCRED returns: a pid, a user and a group.
_CREDENTIALS = struct.Struct("iII")


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def listen(name: str) -> socket.socket:
    """Listens on an address. Raises OSError if another socket has it."""
    listener = _new_socket()
    try:
        listener.setblocking(False)
        listener.bind(name)
        listener.listen(1024)
    except OSError:
        listener.close()
        raise
    return listener


def _if_same_user(connection: socket.socket) -> socket.socket | None:
    """Closes a connection to another user's process. An abstract socket has no permissions to do that."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    if user == os.geteuid():
        return connection
    connection.close()
    return None


def connect(name: str) -> socket.socket | None:
    """Connects without blocking. None unless a process of this user listens there."""
    connection = _new_socket()
    connection.setblocking(False)
    if connection.connect_ex(name) == 0:
        return _if_same_user(connection)
    connection.close()
    return None


def accept(listener: socket.socket) -> socket.socket | None:
    """Accepts without blocking. None if no connection waits, or if it is from another user."""
    try:
        connection, _ = listener.accept()
    except BlockingIOError:
        return None
    connection.setblocking(False)
    return _if_same_user(connection)


def send(connection: socket.socket, message: Struct, fds: Sequence[int] = ()) -> bool:
    """Sends without blocking. Returns False if the other end is gone, or has long stopped reading."""
    data = msgpack.encode(message)
    try:
        if len(data) <= MAX_MESSAGE_BYTES:
            _send_packet(connection, data, fds)
            return True
        with open(_native.memfd("hangless-message"), "wb") as file:
            file.write(data)
            file.flush()
            _send_packet(connection, _IN_A_FILE, [*fds, file.fileno()])
    except OSError:
        return False
    return True


def _send_packet(connection: socket.socket, data: bytes, fds: Sequence[int]) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
    connection.sendmsg([data], rights, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, expected: Any) -> tuple[Any, list[int]] | None:
    """Returns the next message and its descriptors, or None if none has arrived yet.

    Raises EOFError if the connection has closed, or if the message is not of the type `expected`.
    """
    try:
        data, ancillary, _, _ = connection.recvmsg(
            MAX_MESSAGE_BYTES, socket.CMSG_SPACE(_MAX_FDS * _FD.size), socket.MSG_CMSG_CLOEXEC
        )
    except BlockingIOError:
        return None
    except ConnectionResetError:  # The other end closed with messages unread. What it sent is still here.
        return receive(connection, expected)
    except OSError as error:
        raise EOFError from error
    fds = [fd for _, _, packed in ancillary for (fd,) in _FD.iter_unpack(packed)]
    if data == _IN_A_FILE and fds:
        with open(fds.pop(), "rb") as file:
            file.seek(0)
            data = file.read()
    try:
        return msgpack.decode(data, type=expected), fds
    except ValueError as error:  # This includes the empty packet that a closed connection yields.
        for fd in fds:
            os.close(fd)
        raise EOFError from error
