"""The ports that the survivors of a shrink need, opened before the arbiter says who they are.

The arbiter's answer is then all that any survivor must hear. That matters because the old store may have
gone with its host.
"""

from __future__ import annotations

import functools
import hashlib
import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hangless.compat import _world
from hangless.group.rendezvous._formation import Rendezvous
from hangless.group.rendezvous._hosts import HostDirectory, listen, merged, port_of
from hangless.group.rendezvous._store import RendezvousStore
from hangless.monitor._protocol import Admitted
from hangless.rank._job import JobMember
from hangless.rank._supervised import SupervisedGroup

# After this, connecting to the new store fails. It can be short: the port was open before the answer.
_CONNECT_TIMEOUT = timedelta(seconds=10)
# After this, a request to the new store fails. It is the default of torch's own stores.
_STORE_TIMEOUT = timedelta(minutes=5)


class ShrinkPorts:
    """The listening sockets that one rank offers for the survivors' store and monitor."""

    def __init__(self, old: SupervisedGroup, directory: HostDirectory, *, for_a_new_job: bool) -> None:
        self._context = old.context
        self._directory = directory
        self._store: socket.socket | None = None
        self._monitor: socket.socket | None = None
        if len(directory.hosts_of(old.membership.members) or ()) > 1:
            self._store = listen(directory.address, None)
            if for_a_new_job:
                self._monitor = listen(directory.address, old.context.settings.ports)
        self.me = replace(
            old.context.me, store_port=port_of(self._store), monitor_port=port_of(self._monitor)
        )
        """This rank with its ports, as it introduces itself to the arbiter."""

    def new_store(self, admitted: Admitted, old_store: _world.Store) -> RendezvousStore:
        """Where the survivors meet. Across hosts, the first of them serves a new store."""
        first = admitted.peers[0]
        size = len(admitted.peers)
        if not _spans_hosts(admitted):
            return RendezvousStore(lambda: old_store, admitted.job, size)
        address = self._directory.host_of_rank[first.rank].address
        if first.rank != self._context.rank or self._store is None:
            return RendezvousStore(
                functools.partial(_tcp_store, address, first.store_port), admitted.job, size
            )
        store = _tcp_store(address, first.store_port, is_master=True, master_listen_fd=self._store.detach())
        return RendezvousStore(lambda: store, admitted.job, size)

    def member_of_new_job(self, admitted: Admitted) -> JobMember:
        """This rank's place after a shrink of the default group.

        New rank numbers make a new job, with ledgers and verdicts in those numbers.
        """
        local_peers = [
            replace(peer, rank=rank, ledger_fd=-1) for rank, peer in enumerate(admitted.peers) if peer.pid
        ]
        rank = [peer.rank for peer in admitted.peers].index(self._context.rank)
        # As in the first job, each host has a name and a secret of its own.
        here = hashlib.blake2b(f"{admitted.job} {self._directory.here}".encode(), digest_size=4).hexdigest()
        name = admitted.job[: -len(here)] + here
        return JobMember(name, admitted.secret + here, rank, len(admitted.peers), local_peers)

    def hand_over(self, admitted: Admitted, new: Rendezvous, rank: int, folder: Path | None) -> None:
        """Gives the new job its hosts, or on one host a store in its `folder`. `rank` is the new number."""
        if _spans_hosts(admitted):
            # A host's monitor gets the port of the first of its ranks that found one.
            ports_first = sorted(enumerate(admitted.peers), key=lambda pair: not pair[1].monitor_port)
            hosts = merged(
                replace(self._directory.host_of_rank[peer.rank], port=peer.monitor_port, ranks=(number,))
                for number, peer in ports_first
            )
            is_port_used = any(rank in host.ranks and host.port == self.me.monitor_port for host in hosts)
            listener = None
            if is_port_used:
                listener, self._monitor = self._monitor, None
            new.directory.learn(hosts, admitted.secret, listener)
        elif folder:
            store = _lasting_file_store(folder / "store")
            new.store = RendezvousStore(lambda: store, admitted.job, len(admitted.peers))

    def close(self) -> None:
        for listener in filter(None, (self._store, self._monitor)):
            listener.close()


def _spans_hosts(admitted: Admitted) -> bool:
    """Whether any survivor is on another host. Those come without a pid."""
    return not all(peer.pid for peer in admitted.peers)


def _lasting_file_store(path: Path) -> _world.Store:
    """A FileStore that still works after its folder is removed.

    Opened by name, any use of it, its destructor too, would then wait for minutes. So it is opened through
    a descriptor. That is never closed, since C++ may keep the store for any time.
    """
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    store: _world.Store = _world.FileStore(f"/proc/self/fd/{fd}")
    return store


def _tcp_store(address: str, port: int, **role: Any) -> _world.Store:
    store: _world.Store = _world.TCPStore(
        address, port, timeout=_CONNECT_TIMEOUT, wait_for_workers=False, **role
    )
    store.set_timeout(_STORE_TIMEOUT)
    return store
