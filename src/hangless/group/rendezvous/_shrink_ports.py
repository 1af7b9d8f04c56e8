"""What survivors need in order to start anew, taken before the arbiter says who they are.

Its answer is then all that any of them must hear: the old store may have gone with its host.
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
from hangless.group._group import Group
from hangless.group.rendezvous._hosts import listen, merged, port_of
from hangless.group.rendezvous._store import RendezvousStore
from hangless.monitor._protocol import Admitted
from hangless.rank._job import Job

# The port has been open since before the answer.
_CONNECT_WITHIN = timedelta(seconds=10)
_STORE_TIMEOUT = timedelta(minutes=5)


class ShrinkPorts:
    def __init__(self, old: Group, *, for_a_new_job: bool) -> None:
        job = self._job = old.job
        self._store: socket.socket | None = None
        self._monitor: socket.socket | None = None
        if len(job.directory.hosts_of(old.membership.members) or ()) > 1:
            self._store = listen(job.directory.address, None)
            self._monitor = listen(job.directory.address, job.settings.ports) if for_a_new_job else None
        self.me = replace(job.me, store_port=port_of(self._store), monitor_port=port_of(self._monitor))

    def board(self, admitted: Admitted, old_store: _world.Store) -> RendezvousStore:
        """Across hosts, the first survivor serves a new store."""
        first, size = admitted.peers[0], len(admitted.peers)
        if not _spans_hosts(admitted):
            return RendezvousStore(lambda: old_store, admitted.job, size)
        address = self._job.directory.host_of_rank[first.rank].address
        if first.rank != self._job.rank or self._store is None:
            return RendezvousStore(
                functools.partial(_tcp_store, address, first.store_port), admitted.job, size
            )
        store = _tcp_store(address, first.store_port, is_master=True, master_listen_fd=self._store.detach())
        return RendezvousStore(lambda: store, admitted.job, size)

    def new_job(self, admitted: Admitted, board: RendezvousStore) -> Job:
        """New rank numbers make a new job, with ledgers and verdicts in those numbers."""
        old, size = self._job, len(admitted.peers)
        peers = [
            replace(peer, rank=rank, ledger_fd=-1) for rank, peer in enumerate(admitted.peers) if peer.pid
        ]
        rank = [peer.rank for peer in admitted.peers].index(old.rank)
        here = hashlib.blake2b(f"{admitted.job} {old.directory.here}".encode(), digest_size=4).hexdigest()
        job = Job(
            admitted.job[: -len(here)] + here, admitted.secret + here, rank, size, old.settings, board, peers
        )
        if _spans_hosts(admitted):
            # A host's monitor gets the port of the first of its ranks that found one.
            hosts = merged(
                replace(old.directory.host_of_rank[peer.rank], port=peer.monitor_port, ranks=(number,))
                for number, peer in sorted(
                    enumerate(admitted.peers), key=lambda pair: not pair[1].monitor_port
                )
            )
            listener = None
            if self._monitor and any(
                rank in host.ranks and host.port == self.me.monitor_port for host in hosts
            ):
                listener, self._monitor = self._monitor, None
            job.directory.learn(hosts, admitted.secret, listener)
        elif job.folder:
            store = _lasting_file_store(job.folder / "store")
            job.board = RendezvousStore(lambda: store, admitted.job, size)
        return job

    def close(self) -> None:
        for listener in filter(None, (self._store, self._monitor)):
            listener.close()


def _spans_hosts(admitted: Admitted) -> bool:
    return not all(peer.pid for peer in admitted.peers)


def _lasting_file_store(path: Path) -> _world.Store:
    """Whose folder may be removed: by name, any use of it, its destructor too, would then wait for minutes.

    The descriptor is never closed, since C++ may keep the store for any time.
    """
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    store: _world.Store = _world.FileStore(f"/proc/self/fd/{fd}")
    return store


def _tcp_store(address: str, port: int, **role: Any) -> _world.Store:
    store: _world.Store = _world.TCPStore(
        address, port, timeout=_CONNECT_WITHIN, wait_for_workers=False, **role
    )
    store.set_timeout(_STORE_TIMEOUT)
    return store
