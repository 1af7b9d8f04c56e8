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

MAX_MESSAGE_BYTES = 128 * 1024
# Stands for a larger message, which is in the last descriptor. No MessagePack begins with this byte.
_IN_A_FILE = b"\xc1"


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


def send(connection: socket.socket, message: Struct, fds: Sequence[int] = ()) -> bool:
    """Never blocks. False if the other end is gone, or has long stopped reading."""
    data = msgpack.encode(message)
    try:
        if len(data) <= MAX_MESSAGE_BYTES:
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
            MAX_MESSAGE_BYTES, socket.CMSG_SPACE(16), socket.MSG_CMSG_CLOEXEC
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
