"""Which host each rank is on, and where the hosts' monitors listen."""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from msgspec import msgpack
from msgspec.structs import replace

from hangless._options import Settings
from hangless.group.rendezvous._own_address import AddressHint, OwnAddress
from hangless.group.rendezvous._store import RendezvousStore, Sleep
from hangless.monitor._hosts import Host, Network
from hangless.rank._context import RankContext
from hangless.record._notes import SpansHosts
from hangless.system._addresses import family_of

# Many monitors may connect before this host's monitor has got the socket.
_BACKLOG = 1024


def host_of(settings: Settings) -> str:
    """This host's id. It is equal for processes that can use each other's local sockets and pids."""
    return _id_of([settings.host_id or socket.gethostname(), os.geteuid()], "net", "pid")


def network_id() -> str:
    """An id that is equal for processes which share one loopback interface."""
    return _id_of([], "net")


def _id_of(marks: list[object], *namespaces: str) -> str:
    """A hash of the marks, the running kernel, and these namespaces of this process."""
    with contextlib.suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    for namespace in namespaces:
        with contextlib.suppress(OSError):
            marks.append(os.readlink(f"/proc/self/ns/{namespace}"))
    return hashlib.blake2b(repr(marks).encode(), digest_size=8).hexdigest()


def listen(address: str, ports: range | None) -> socket.socket | None:
    """A socket on the first of these ports that is free, or on any port if none is given. None on failure."""
    for port in ports or (0,):
        with contextlib.suppress(OSError):
            return socket.create_server((address, port), family=family_of(address), backlog=_BACKLOG)
    return None


def port_of(listener: socket.socket | None) -> int:
    return int(listener.getsockname()[1]) if listener else 0


def merged(hosts: Iterable[Host]) -> list[Host]:
    """One entry for each host, with all of its ranks. They are sorted by their lowest ranks."""
    first: dict[str, Host] = {}
    ranks: dict[str, set[int]] = {}
    for host in hosts:
        first.setdefault(host.id, host)
        ranks.setdefault(host.id, set()).update(host.ranks)
    return sorted(
        (replace(host, ranks=tuple(sorted(ranks[id]))) for id, host in first.items()), key=_lowest_rank
    )


def _lowest_rank(host: Host) -> int:
    return host.ranks[0]


def _decoded(entries: list[bytes]) -> list[Host]:
    return [msgpack.decode(entry, type=Host) for entry in entries]


class HostDirectory:
    """What this rank has learned of the job's hosts. It passes each piece of news on to the monitor."""

    def __init__(
        self, context: RankContext, tell_monitor: Callable[[Network, socket.socket | None], None]
    ) -> None:
        self._context = context
        self._tell_monitor = tell_monitor
        self.here = host_of(context.settings)
        self.host_of_rank: dict[int, Host] = {}
        """Empty while the job seems to have one host. Other threads read it, so it is replaced whole."""
        self._secret = ""
        """The same on all hosts. Monitors derive their keys from it."""
        self._lock = threading.RLock()
        """Watch mode discovers hosts in the background, perhaps while a group of ours does too."""

    def hosts_of(self, members: Sequence[int]) -> list[list[int]] | None:
        """A group's own rank numbers, in a list for each host. None if that needs `discover` first."""
        if self._context.peers.keys() >= set(members):
            return [list(range(len(members)))]
        if not self.host_of_rank.keys() >= set(members):
            return None
        hosts: dict[str, list[int]] = {}
        for rank, member in enumerate(members):
            hosts.setdefault(self.host_of_rank[member].id, []).append(rank)
        return list(hosts.values())

    @property
    def address(self) -> str:
        """Where other hosts reach this one."""
        return self.host_of_rank[self._context.rank].address

    def discover(self, store: RendezvousStore, key: str, size: int, sleep: Sleep) -> bool:
        """Learns the hosts of a group that has several. For a group on one host it waits until cancelled."""
        # A rank that finds another host's id there knows that the group has several, and tells the rest.
        first = store.first(f"host of {key}", self.here)
        if first != self.here:
            store.post(f"{key} spans hosts", self.here.encode())
        not_first = store.read(f"{key} spans hosts", sleep).decode()
        if self._context.rank not in self.host_of_rank:
            self._announce(store, not_first if first == self.here else first, sleep)
        own = replace(self.host_of_rank[self._context.rank], ranks=(self._context.rank,))

        def learn(entries: list[bytes]) -> None:
            self.learn(_decoded(entries))

        # So that a rank which never comes can be named, one on each host follows who has come.
        follows = store.count(f"followers of {key} on {self.here}") == 1
        learn(
            store.share(
                f"hosts of {key}", msgpack.encode(own), size, sleep, _condensed, learn if follows else None
            )
        )
        return True

    def _announce(self, store: RendezvousStore, other_host: str, sleep: Sleep) -> None:
        """Learns this host's own entry. The first rank on each host chooses its address and port."""
        context = self._context
        own_address = OwnAddress(store.store(), network_id())
        key = f"monitor on {self.here}"
        listener = None
        secret = store.secret("secret")
        try:
            if store.count(f"ranks on {self.here}") == 1:
                # Before it reads, since the other host may need this one's hint too.
                store.post(f"hint from {self.here}", msgpack.encode(own_address.hint))
                address = own_address.hint.address or own_address.given(
                    msgpack.decode(store.read(f"hint from {other_host}", sleep), type=AddressHint)
                )
                listener = listen(address, context.settings.ports)
                store.post(
                    key,
                    msgpack.encode(
                        Host(self.here, context.ledger.identity.host, address, port_of(listener), ())
                    ),
                )
            own = msgpack.decode(store.read(key, sleep), type=Host)
        except BaseException:
            if listener:
                listener.close()
            raise
        self.learn([replace(own, ranks=(context.rank,))], secret, listener)

    def learn(self, hosts: Sequence[Host], secret: str = "", listener: socket.socket | None = None) -> None:
        """Adds hosts and ranks to what is known. It takes over `listener`, the monitor's port."""
        with self._lock:
            self._learn(hosts, secret, listener)

    def _learn(self, hosts: Sequence[Host], secret: str, listener: socket.socket | None) -> None:
        context = self._context
        known = {host.id: host for host in self.host_of_rank.values()}
        if not known:
            context.ledger.note(SpansHosts())
        self._secret = secret or self._secret
        all_hosts = merged([*known.values(), *hosts])
        if all_hosts != sorted(known.values(), key=_lowest_rank):
            self.host_of_rank = {rank: host for host in all_hosts for rank in host.ranks}
            network = Network(self._secret, self.here, tuple(all_hosts), context.settings.unreachable_after)
            self._tell_monitor(network, listener)


def _condensed(entries: list[bytes]) -> list[bytes]:
    return [msgpack.encode(host) for host in merged(_decoded(entries))]
