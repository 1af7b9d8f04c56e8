"""Brings a group's ranks together: through a local socket on each host, and the store between hosts."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from hangless import _native
from hangless.engines import _shm
from hangless.engines._cpu import CpuEngine
from hangless.engines._interface import CommContext
from hangless.engines._tracked import FailedComm, error_summary
from hangless.engines.multihost._comm import MultihostComm
from hangless.engines.multihost._transport import Transport
from hangless.group.rendezvous._connecting import NO_STORE, Connecting
from hangless.group.rendezvous._local import Meeting
from hangless.group.rendezvous._store import Sleep, SupersededError
from hangless.rank._errors import ArgumentError
from hangless.record._frames import sanitize
from hangless.record._notes import Broken
from hangless.record._verdict import Verdict
from hangless.system._background import BackgroundTask

if TYPE_CHECKING:
    from hangless.group._group import Group

_NAP = 0.02
# Ranks on one host have usually met by then, and the store is never asked.
_CENSUS_AFTER = 0.02
_TO_NOTICE = 0.5


class GaveUpError(Exception):
    """The group has a verdict, or was closed."""


class Formation:
    _creation: _native.Entry  # While it runs.

    def __init__(self, group: Group) -> None:
        self._group: Group = weakref.proxy(group)
        self._job = group.job
        self.verdict: Verdict | None = None
        """One that came meanwhile."""
        self.alarmed = self.cancelled = self._is_broken = False
        self._has_formed_elsewhere = False
        self._hosts = self._job.directory.hosts_of(group.membership.members)
        if self._job.is_guest and self._hosts and self._hosts[1:]:
            self._hosts = None  # Other members may know less, and a census takes all.
        self._memory: int | None = None
        self._wire: Transport | None = None
        self._connect_later: Callable[[], None] | None = None
        self._meeting: Meeting | None = None

    def hear(self, verdict: Verdict, has_formed_elsewhere: bool) -> None:
        """A group that has formed on one rank forms on all, and their first call raises."""
        if self.verdict is None:
            self._has_formed_elsewhere, self.verdict = has_formed_elsewhere, verdict

    @property
    def engine_name(self) -> str:
        if not self._hosts or len(self._hosts) == 1:
            return "shm"
        return "gloo" if len(self._hosts) == self._group.size else "shm and gloo"

    def run(self, creation: _native.Entry, memory: int | None) -> None:
        """Waits for all members, unless they share `memory` already."""
        self._creation, self._memory = creation, memory
        try:
            if memory is None and self._hosts is None:
                self._find_hosts()
            if self._memory is None and self._hosts:
                self._connect(self._hosts)
        except SupersededError:
            time.sleep(_TO_NOTICE)  # Others who joined the same run must not take this rank's leaving amiss.
            raise
        except GaveUpError:
            if not self._has_formed_elsewhere:
                raise
        finally:
            del self._creation
            self.alarmed = False

    def _find_hosts(self) -> None:
        """If all are on this host they simply meet. The census ends only if they are not."""
        group, directory = self._group, self._job.directory

        def census(sleep: Sleep) -> bool:
            sleep(_CENSUS_AFTER)
            return directory.discover(group.board, group.membership.key, group.size, sleep)

        with contextlib.closing(BackgroundTask(census)) as errand:
            meeting = self._open_meeting("group", list(range(group.size)))

            def is_settled() -> bool:
                error = errand.error
                if errand.result or self._has_met(meeting):
                    return True
                if isinstance(error, ValueError | SupersededError):
                    raise error
                if error and directory.host_of_rank:  # On one host, the store is not needed.
                    self._break(NO_STORE, error)
                return False

            self._until(is_settled, lambda nap: meeting.pause(min(nap, _NAP / 4)))
        if self._memory is None:
            self._hosts = directory.hosts_of(group.membership.members)

    def _connect(self, hosts: list[list[int]]) -> None:
        group = self._group
        neighbours = next(ranks for ranks in hosts if group.rank in ranks)
        if len(hosts) == 1 or len(neighbours) > 1:
            meeting = self._open_meeting("group" if len(hosts) == 1 else "host's part of", neighbours)
            self._until(partial(self._has_met, meeting), meeting.pause)
        if len(hosts) == 1:
            return
        wire = Transport(group.rank, group.membership.members)
        connecting = Connecting(wire, group.board, group.membership.key, self._job.directory.address)
        if group.takeover and "cpu" not in group.takeover.by_device:
            # NCCL's groups can be too large for a mesh, and need one only to split, shrink or be strict.
            self._wire, self._connect_later = wire, connecting.finish_within_a_call
            return

        def is_connected() -> bool:
            if isinstance(errand.error, SupersededError):
                raise errand.error
            if errand.error:
                self._break(connecting.trouble, errand.error)
            return bool(errand.result)

        with contextlib.closing(connecting.start()) as errand:
            try:
                self._until(is_connected, errand.pause)
            except BaseException:
                wire.cut()
                raise
        self._wire = wire

    def _open_meeting(self, purpose: str, ranks: list[int]) -> Meeting:
        self.close_meeting()
        group, address = self._group, self._job.address(f"{purpose} {self._group.membership.key}")
        meeting = self._meeting = Meeting(address, self._job.me, len(ranks), hosting=group.rank == ranks[0])
        return meeting

    def _has_met(self, meeting: Meeting) -> bool:
        if met := meeting.poll():
            self._memory, peers = met
            self._job.peers.update((peer.rank, peer) for peer in peers)
            if len(peers) > _native.MAX_RANKS:
                raise ArgumentError(
                    f"hangless: a group can have up to {_native.MAX_RANKS} ranks a host, not {len(peers)}"
                )
        return met is not None

    def _break(self, what: str, error: Exception) -> None:
        """Most likely a rank has gone, which is for the diagnosis to say."""
        if not self._is_broken:
            self._is_broken = True
            self._job.ledger.note(Broken(self._creation.id, sanitize(f"{what}: {error_summary(error)}")))
            self._job.alarm()

    def _until(self, is_done: Callable[[], bool], pause: Callable[[float], None]) -> None:
        nap, asked = _NAP / 64, False
        while not self.cancelled:
            began, verdict = time.monotonic_ns(), self.verdict
            if is_done():
                self._creation.moved()
                return
            if verdict:
                break
            self.alarmed = self._creation.blocked(began)[0] >= self._group.timeout_ns or self._is_broken
            if nap == _NAP and not asked:  # A member may be gone already.
                asked = True
                self._job.alarm()
            pause(nap)
            nap = min(2 * nap, _NAP)
        raise GaveUpError

    def engine(self, place: CommContext) -> CpuEngine:
        rank, size, memory = place.rank, place.size, self._memory
        if self._has_formed_elsewhere:
            return CpuEngine(FailedComm(place), rank, size)
        if self._wire is None or self._hosts is None:
            assert memory is not None
            return CpuEngine(_shm.open_shared(memory, place), rank, size)
        neighbours, local = next(ranks for ranks in self._hosts if rank in ranks), None
        if memory is not None:
            local = _shm.open_unrecorded(
                memory, place._replace(rank=neighbours.index(rank), size=len(neighbours))
            )
        return CpuEngine(
            MultihostComm(place, self._wire, self._hosts, local, self._connect_later), rank, size
        )

    def close_meeting(self) -> None:
        meeting, self._meeting = self._meeting, None
        if meeting:
            meeting.close()

    def close(self) -> None:
        self.close_meeting()
        memory, self._memory, self._wire = self._memory, None, None
        if memory is not None:
            os.close(memory)
