"""Connects a group's ranks with Gloo."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from hangless.compat._backends import new_gloo
from hangless.compat._world import Store
from hangless.engines.multihost._transport import Transport

# When this runs out, Gloo gives up connecting. It need not cover a late rank, as the group's timeout does:
# all ranks have arrived by the time that Gloo connects them.
_CONNECT_TIMEOUT = timedelta(minutes=5)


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
