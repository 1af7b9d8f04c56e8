"""Connects a group's ranks with Gloo, and finds the address that the job uses."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import stat
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import psutil

from hangless.compat._backends import new_gloo
from hangless.compat._world import Store
from hangless.engines.multihost._transport import Transport
from hangless.system._addresses import family_of

_INTERFACE = "GLOO_SOCKET_IFNAME"
# All ranks have arrived by the time Gloo connects them.
_CONNECT_TIMEOUT = timedelta(minutes=5)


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


def connect(transport: Transport, address: str, share: Callable[[bytes], list[bytes]]) -> None:
    """Blocks until all ranks are connected. `share` gives every rank what each of them passed.

    Call it on a thread of its own, whose scheduling Gloo's thread inherits. That one spins while another
    holds a connection's lock, so it must not take the core from the thread that has just woken it.
    """
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    before = _connections(address)
    backend = new_gloo(_Addresses(share), transport.rank, len(transport.members), address, _CONNECT_TIMEOUT)
    transport.attach(backend, _connections(address) - before)


def _connections(address: str) -> set[tuple[int, int]]:
    """The descriptor and inode of each that this process has at that address."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(fd)).st_mode) and _is_connection_at(fd, address):
                found.add((fd, status.st_ino))
    return found


def _is_connection_at(fd: int, address: str) -> bool:
    if socket.getdefaulttimeout() is not None:  # Python would make the socket nonblocking.
        return True
    with socket.socket(fileno=os.dup(fd)) as probe:
        return (
            probe.family != socket.AF_UNIX and bool(probe.getpeername()) and probe.getsockname()[0] == address
        )
