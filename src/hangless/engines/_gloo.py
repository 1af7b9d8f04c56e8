"""Connects a group's ranks with Gloo, and finds the address that the job uses."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import psutil

from hangless.compat._backends import new_gloo
from hangless.compat._world import Store

_INTERFACE = "GLOO_SOCKET_IFNAME"
# All ranks have arrived by the time Gloo connects them.
_CONNECT_WITHIN = timedelta(minutes=5)


def job_address() -> str:
    """Gloo's own choice, except that the way to the job's first host is preferred to loopback."""
    if name := os.environ.get(_INTERFACE, "").split(",")[0].strip():
        return _address_of_interface(name)
    for candidate in (_own_addresses(), _way_to(os.environ.get("MASTER_ADDR"))):
        with contextlib.suppress(OSError, UnicodeError):
            for address in candidate:
                if not ipaddress.ip_address(address).is_loopback and _can_bind(address):
                    return address
    return "127.0.0.1"


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _address_of_interface(name: str) -> str:
    interfaces = psutil.net_if_addrs()
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in interfaces.get(name, ()):
            if entry.family == family and not ipaddress.ip_address(entry.address).is_link_local:
                return entry.address
    raise ValueError(
        f"hangless: {_INTERFACE} is {name!r}, but that is no interface with an address; "
        f"this host has {', '.join(interfaces)}"
    )


def _own_addresses() -> Iterable[str]:
    for *_, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
        yield str(address[0])


def _way_to(host: str | None) -> Iterable[str]:
    for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else ():
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # Only picks a route; nothing is sent.
            yield probe.getsockname()[0]


def _can_bind(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(family_of(address)) as probe:
        probe.bind((address, 0))
        return True
    return False


class _Addresses(Store):
    """Stands in for the store, from which each rank's Gloo would ask for each other's address."""

    def __init__(self, share: Callable[[bytes], list[bytes]]) -> None:
        super().__init__()
        self._share: Callable[[bytes], list[bytes]] | None = share
        self._known: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        share, self._share = self._share, None
        if share is None:
            raise RuntimeError(f"this Gloo publishes more than its address ({key})")
        for entry in share(key.encode() + b"\0" + bytes(value)):
            name, _, address = entry.partition(b"\0")
            self._known[name.decode()] = address

    def get(self, key: str) -> bytes:
        return self._known[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)


def connect(rank: int, size: int, address: str, share: Callable[[bytes], list[bytes]]) -> Any:
    """Blocks until all ranks are connected. `share` gives every rank what each of them passed."""
    return new_gloo(_Addresses(share), rank, size, address, _CONNECT_WITHIN)
