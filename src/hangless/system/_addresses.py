"""Names and families of socket addresses."""

from __future__ import annotations

import hashlib
import socket


def local_address(secret: str, purpose: str) -> str:
    """The address of a Unix socket that all processes with this secret agree on.

    It is in the abstract namespace, so that no file is left behind. Without the secret, nobody can work
    it out and bind it first.
    """
    return "\0hangless-" + hashlib.sha256(f"{secret}/{purpose}".encode()).hexdigest()[:32]


def family_of(address: str) -> socket.AddressFamily:
    """Tells an IPv6 address from an IPv4 one."""
    return socket.AF_INET6 if ":" in address else socket.AF_INET
