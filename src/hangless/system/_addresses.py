"""Names and families of socket addresses."""

from __future__ import annotations

import hashlib
import socket


def local_address(secret: str, purpose: str) -> str:
    """In the abstract namespace, so that no file is left. Nobody without the secret can take it first."""
    return "\0hangless-" + hashlib.sha256(f"{secret}/{purpose}".encode()).hexdigest()[:32]


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
