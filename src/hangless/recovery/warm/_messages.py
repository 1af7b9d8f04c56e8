"""What the launcher, the fork server and a warm rank tell each other.

A message can be larger than a socket takes at once, so each travels in a file in memory.
`system/_unix_socket.py` does not fit: it never waits, and its encoding refuses variables that are not UTF-8.
"""

from __future__ import annotations

import socket
from collections.abc import Sequence
from typing import TypeVar

from msgspec import Struct

from hangless import _native
from hangless.system._json import from_json, to_json

_T = TypeVar("_T")
_MAX_DESCRIPTORS = 3


class Report(Struct, frozen=True):
    """The server's answer to a `Plan`."""

    left_out: dict[str, str] = {}
    is_spoiled: bool = False
    """It has ended, and a server that leaves those modules out must take its place."""
    failure: str = ""
    """Why no server can follow the plan. It is empty if one can."""


class Start(Struct, frozen=True):
    """What a warm rank is to run. Its standard output and error come with the message."""

    command: list[str]
    environment: dict[str, str]


def send(connection: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    with open(_native.memfd("hangless-message"), "wb") as file:
        file.write(to_json(message).encode())
        file.flush()
        socket.send_fds(connection, [b"!"], [file.fileno(), *descriptors])


def receive(connection: socket.socket, expected: type[_T]) -> tuple[_T, list[int]]:
    """Waits for a message and its descriptors. Raises ConnectionError if the other side hangs up."""
    _, descriptors, _, _ = socket.recv_fds(connection, 1, _MAX_DESCRIPTORS)
    if not descriptors:
        raise ConnectionError("the other side has hung up")
    with open(descriptors[0], "rb") as file:
        file.seek(0)
        return from_json(file.read(), expected), descriptors[1:]
