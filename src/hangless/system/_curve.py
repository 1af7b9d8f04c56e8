"""Keys and authentication for ZeroMQ sockets between hosts, which are encrypted with CURVE.

CURVE leaves it to the application to accept a caller's key, through the ZeroMQ Authentication Protocol
(ZAP). We answer those requests ourselves. `zmq.auth` would do it with asyncio and a thread, which was
measured to add 5 MB to a monitor of 27 MB, and 65 ms to its start (pyzmq 27, Python 3.11).
"""

from __future__ import annotations

import hashlib

import zmq
from zmq.utils import z85

ZAP_ENDPOINT = "inproc://zeromq.zap.01"
"""Where ZeroMQ asks whether to accept a connection."""


def key_pair(secret: str, purpose: str) -> tuple[bytes, bytes]:
    """A public and a private key. Everyone who has the secret gets the same pair."""
    private = z85.encode(hashlib.sha256(f"{secret}/{purpose}".encode()).digest())
    return zmq.curve_public(private), private


class Keys:
    """The keys of one service: a pair for its servers, and a pair for its callers."""

    def __init__(self, secret: str, service: str) -> None:
        self._server_public, self._server_private = key_pair(secret, f"{service} server")
        self._caller_public, self._caller_private = key_pair(secret, f"{service} caller")

    def secure_server(self, server: zmq.Socket[bytes]) -> None:
        server.zap_domain = b"hangless"
        server.curve_server = True
        server.curve_secretkey = self._server_private

    def secure_caller(self, caller: zmq.Socket[bytes]) -> None:
        caller.curve_serverkey = self._server_public
        caller.curve_publickey = self._caller_public
        caller.curve_secretkey = self._caller_private

    def answer_to(self, request: list[bytes]) -> list[bytes]:
        """The answer to a ZAP request. It accepts the callers' key, and refuses all others."""
        _version, request_id, _domain, _address, _identity, mechanism, *keys = request
        is_ours = mechanism == b"CURVE" and keys == [z85.decode(self._caller_public)]
        return [b"1.0", request_id, b"200" if is_ours else b"400", b"", b"", b""]
