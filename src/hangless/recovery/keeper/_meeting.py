"""The meeting of an attempt's keepers: they choose the snapshot to go on from, and link up for the mirror."""

from __future__ import annotations

import contextlib
import secrets
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from hangless.recovery.keeper._disk import Share
from hangless.recovery.keeper._hosts import Hosts, Sleep, limited
from hangless.recovery.keeper._mirror import MirrorClient, MirrorServer, endpoint_of
from hangless.recovery.keeper._slots import Slots, SnapshotId

# A restarted job gives the meeting up after this without all hosts, and goes back to torch's rendezvous.
_ARRIVAL_TIMEOUT = 60.0
# The same, for hosts that fetch their snapshots. It is enough for a terabyte.
_FETCH_TIMEOUT = 3600.0

Listen = Callable[[Hosts, Sleep], socket.socket | None]
"""Opens the mirror's socket, or gives None if it cannot. All keepers call it at the same point."""


class Site(NamedTuple):
    """Where one keeper stands in the job."""

    hosts: Hosts
    share: Share
    host_name: str = ""
    listen: Listen | None = None
    """None for a keeper that has no mirror."""
    keepers_on_host: int = 1
    """How many keepers share this host's memory."""
    out_of_reach: set[str] | None = None
    """The hosts that were alive, but could not be copied from. The keepers of later attempts get it too."""


class Member(Struct, frozen=True):
    """What a keeper tells the others at the meeting."""

    host_name: str
    ranks: tuple[int, ...]
    held: tuple[tuple[SnapshotId, tuple[int, ...]], ...]
    world_size: int
    """That of the snapshots which it holds."""
    endpoint: str | None
    secret: str
    """The mirror's keys are made from that of the first keeper."""
    token: str
    """The attempt is named by that of the first keeper."""


def newest_whole(members: Sequence[Member]) -> tuple[SnapshotId, int] | None:
    """The newest snapshot of which every part is on some host, and its world size."""
    ranks: dict[SnapshotId, set[int]] = {}
    sizes: dict[SnapshotId, int] = {}
    for member in members:
        for snapshot, held in member.held:
            ranks.setdefault(snapshot, set()).update(held)
            sizes[snapshot] = member.world_size
    return max(((each, size) for each, size in sizes.items() if len(ranks[each]) == size), default=None)


class Meeting:
    """One keeper's knowledge of the others, and its copying from them. `close` may come from any thread."""

    def __init__(
        self, site: Site, slots: Slots, while_open: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> None:
        """Slots are changed only inside `while_open`, which raises once the keeper is closed."""
        self.members: list[Member] = []
        self.out_of_reach = set() if site.out_of_reach is None else site.out_of_reach
        self._site = site
        self._slots = slots
        self._while_open = while_open
        self._server: MirrorServer | None = None
        self._client: MirrorClient | None = None

    @property
    def has_mirror(self) -> bool:
        return self._site.listen is not None and self._site.hosts.count > 1

    @property
    def mirrored(self) -> Member:
        """The keeper whose snapshots this one holds a copy of."""
        return self.members[self._site.hosts.index - 1]

    def hold(self, sleep: Sleep, held_world_size: int, *, is_restart: bool) -> None:
        """Waits for all keepers, and starts the mirror's server."""
        site = self._site
        if is_restart:
            sleep = limited(sleep, _ARRIVAL_TIMEOUT)
        site.hosts.join()
        site.hosts.gather(True, bool, sleep)  # A barrier: no port is opened until all hosts have come.
        with contextlib.ExitStack() as cleanup:
            listener = site.listen(site.hosts, sleep) if site.listen and self.has_mirror else None
            if listener:
                cleanup.enter_context(listener)
            held = tuple((snapshot, tuple(ranks)) for snapshot, ranks in self._slots.held().items())
            endpoint = endpoint_of(listener) if listener else None
            own = Member(
                site.host_name,
                tuple(site.share.ranks),
                held,
                held_world_size,
                endpoint,
                secrets.token_hex(32),
                secrets.token_hex(4),
            )
            members = site.hosts.gather(own, Member, sleep)
            with self._while_open():
                self.members = members
                if listener:
                    self._server = MirrorServer(listener, members[0].secret, self._slots)

    def collect(self, snapshot: SnapshotId, sleep: Sleep) -> list[str]:
        """Fetches the parts that this host lacks. Returns what kept any host from getting its own ranks'."""
        problem = ""
        try:
            self._fetch_missing(self._site.share.ranks, snapshot, sleep)
        except OSError as error:
            problem = f"{self._site.host_name} could not fetch it: {error}"
        if self.has_mirror and self.mirrored.host_name not in self.out_of_reach:
            with contextlib.suppress(OSError):  # The first round tries again, and warns.
                self._fetch_missing(self.mirrored.ranks, snapshot, sleep)
        # Also a barrier: until all have fetched, no slot may be freed.
        return list(filter(None, self._site.hosts.gather(problem, str, limited(sleep, _FETCH_TIMEOUT))))

    def _fetch_missing(self, ranks: Iterable[int], snapshot: SnapshotId, sleep: Sleep) -> None:
        for rank in ranks:
            held = [each for each, holders in self._slots.held().items() if rank in holders]
            if snapshot not in held:
                source = next(each for each in self.members if rank in dict(each.held).get(snapshot, ()))
                # Should this fail, the job may still need the older snapshot.
                self.fetch(source, rank, snapshot, max(held, default=None), sleep)

    def fetch(
        self, source: Member, rank: int, snapshot: SnapshotId, keep: SnapshotId | None, sleep: Sleep
    ) -> None:
        """Copies a rank's part from another keeper, beside its part of `keep`. Raises OSError."""
        client = self._client_of(source)
        if client is None:
            raise OSError(f"{source.host_name}, which has no free port")
        with self._while_open():
            slot = self._slots.vacate(rank, keep)
        size = 0
        try:
            for chunk in client.chunks(rank, snapshot, sleep):
                with self._while_open():
                    self._slots.write(rank, slot, size, chunk)
                size += len(chunk)
        except OSError as error:
            self.hang_up()
            raise OSError(f"{source.host_name} at {source.endpoint}: {error}") from None
        with self._while_open():
            self._slots.mark(rank, slot, snapshot, size)

    def is_connected_to(self, source: Member) -> bool:
        """It never waits. The first call begins to connect."""
        client = self._client_of(source)
        return client is not None and client.is_connected

    def _client_of(self, source: Member) -> MirrorClient | None:
        if self._client is None or self._client.endpoint != source.endpoint:
            self.hang_up()
            if source.endpoint:
                self._client = MirrorClient(source.endpoint, self.members[0].secret)
        return self._client

    def hang_up(self) -> None:
        """Closes the connection to another keeper. Only the thread that fetches may call it."""
        if self._client:
            self._client.close()
            self._client = None

    def close(self) -> None:
        """Stops the server. The keeper must be closed already, so that none is started afterwards."""
        if self._server:
            self._server.close()
            self._server = None
