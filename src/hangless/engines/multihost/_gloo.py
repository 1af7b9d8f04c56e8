"""Connects a group's ranks with Gloo, and finds the address at which other hosts can reach this one."""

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

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
# When this runs out, Gloo gives up connecting. It need not cover a late rank, as the group's timeout does:
# all ranks have arrived by the time that Gloo connects them.
_CONNECT_TIMEOUT = timedelta(minutes=5)


def job_address() -> str:
    """The address that this host uses for the job.

    As in Gloo, it is that of GLOO_SOCKET_IFNAME, or else that of the host's name. But where Gloo would then
    fall back on loopback, this first tries the address from which MASTER_ADDR is reached.
    """
    interface = os.environ.get(_INTERFACE_VARIABLE, "").split(",")[0].strip()
    if interface:
        return _address_of_interface(interface)
    for candidates in (_addresses_of_hostname(), _addresses_that_reach(os.environ.get("MASTER_ADDR"))):
        with contextlib.suppress(OSError, UnicodeError):  # The generators look names up only in here.
            for address in candidates:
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
        f"hangless: {_INTERFACE_VARIABLE} is {name!r}, but that is no interface with an address; "
        f"this host has {', '.join(interfaces)}"
    )


def _addresses_of_hostname() -> Iterable[str]:
    for *_, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
        yield str(address[0])


def _addresses_that_reach(host: str | None) -> Iterable[str]:
    """This host's addresses from which the kernel would send to that host."""
    if not host:
        return
    for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # On a UDP socket this only picks a route, and sends nothing.
            yield probe.getsockname()[0]


def _can_bind(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(family_of(address)) as probe:
        probe.bind((address, 0))
        return True
    return False


class _AddressStore(Store):
    """The store that Gloo is given to connect through.

    Gloo sets one key with its address, and then gets every other rank's key. On the job's store, that would
    be a request for each pair of ranks. Here `set` exchanges all addresses at once, and `get` is local.
    """

    def __init__(self, share: Callable[[bytes], list[bytes]]) -> None:
        super().__init__()
        self._share: Callable[[bytes], list[bytes]] | None = share
        self._addresses: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        share, self._share = self._share, None
        if share is None:
            raise RuntimeError(f"this Gloo publishes more than its address ({key})")
        for entry in share(key.encode() + b"\0" + bytes(value)):
            name, _, address = entry.partition(b"\0")
            self._addresses[name.decode()] = address

    def get(self, key: str) -> bytes:
        return self._addresses[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)


def connect(transport: Transport, address: str, share: Callable[[bytes], list[bytes]]) -> None:
    """Connects the transport, and blocks until that is done. `share` gives every rank what each has passed.

    Call it on a thread of its own, because it changes that thread's scheduling for Gloo's thread to inherit.
    """
    # Gloo's thread spins while another holds a connection's lock. As a batch thread, it does not take the
    # core from the thread that has just woken it and still holds that lock.
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Gloo does not say which sockets it has, so they are taken to be those that appear meanwhile.
    before = _connections(address)
    size = len(transport.members)
    backend = new_gloo(_AddressStore(share), transport.rank, size, address, _CONNECT_TIMEOUT)
    transport.attach(backend, _connections(address) - before)


def _connections(address: str) -> set[tuple[int, int]]:
    """The descriptor and inode of each connection that this process has at that local address."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode) and _is_connection_at(fd, address):
                found.add((fd, status.st_ino))
    return found


def _is_connection_at(fd: int, address: str) -> bool:
    if socket.getdefaulttimeout() is not None:
        return True  # It cannot be asked: wrapping the socket in a Python object would make it nonblocking.
    with socket.socket(fileno=os.dup(fd)) as probe:
        return (
            probe.family != socket.AF_UNIX and bool(probe.getpeername()) and probe.getsockname()[0] == address
        )
