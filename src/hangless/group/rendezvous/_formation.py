"""Brings a group's ranks together: through a local socket on each host, and the store between hosts.

After a subgroup has claimed its number, there are up to three steps:
1. Find out which hosts the members are on, unless an earlier group has shown that.
2. Meet the members on this host, and get the memory that they will share.
3. If there are other hosts, connect to their ranks through Gloo.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from hangless import _native
from hangless.diagnosis.rules._store_host import STORE_ANSWERS, STORE_IS_SILENT
from hangless.engines import _shm
from hangless.engines._cpu import CpuEngine
from hangless.engines._interface import CommContext
from hangless.engines._tracked import FailedComm, error_summary
from hangless.engines.multihost._comm import MultihostComm
from hangless.engines.multihost._transport import Transport
from hangless.group._takeover import Takeover
from hangless.group.rendezvous._claims import NumberClaims
from hangless.group.rendezvous._connecting import NO_STORE, Connecting
from hangless.group.rendezvous._hosts import HostDirectory
from hangless.group.rendezvous._local import Meeting
from hangless.group.rendezvous._store import RendezvousStore, Sleep, SupersededError
from hangless.rank._errors import ArgumentError
from hangless.rank._lifecycle import Phase
from hangless.rank._supervised import SupervisedGroup
from hangless.record._frames import sanitize
from hangless.record._notes import Broken, Described
from hangless.record._snapshot import Arguments
from hangless.system._background import BackgroundTask

# A waiting rank checks at doubling intervals between these. Each check renews its record in the ledger.
_MAX_CHECK_INTERVAL = 0.02
_MIN_CHECK_INTERVAL = _MAX_CHECK_INTERVAL / 64
# Nothing wakes the waiting thread when host discovery ends, so it checks at least this often meanwhile.
_DISCOVERY_CHECK_INTERVAL = _MAX_CHECK_INTERVAL / 4
# Host discovery begins after this. Ranks on one host have usually met by then, and never ask the store.
_DISCOVERY_DELAY = 0.02
# A rank that has joined an outdated run leaves it after this. The others who joined that run have by
# then noticed the same, and do not take its leaving for a fault.
_SUPERSEDED_LEAVE_DELAY = 0.5
# The store counts as silent once a request has taken this long, and this share of the timeout. The store of
# a large job can be slow.
_MIN_STORE_SILENCE = 1.0
_STORE_SILENCE_SHARE = 0.1


class GaveUpError(Exception):
    """The group got a verdict, or was closed, before it had formed."""


@dataclass
class Rendezvous:
    """What all of a job's groups use to find their ranks."""

    store: RendezvousStore
    directory: HostDirectory
    is_guest: bool = False
    """Whether the default group belongs to another backend. Then no group has shown all ranks' hosts."""
    claims: NumberClaims = field(default_factory=NumberClaims)


class Formation:
    """The forming of one group on one rank. `run` waits for the members, and `engine` uses the result."""

    # Both are set while `run` runs.
    _creation: _native.Entry
    _timeout_ns: int

    def __init__(
        self,
        group: SupervisedGroup,
        rendezvous: Rendezvous,
        store: RendezvousStore,
        takeover: Takeover | None,
    ) -> None:
        self._group = group
        self._context = group.context
        self._directory = rendezvous.directory
        self._claims = rendezvous.claims
        self._store = store
        # NCCL's groups can be too large to connect every pair of ranks through Gloo. They need that only
        # to split, to shrink or to be strict.
        self._connects_on_demand = takeover is not None and "cpu" not in takeover.by_device
        self._hosts = self._directory.hosts_of(group.membership.members)
        """The group's own rank numbers, in a list for each host. None until they are known."""
        if rendezvous.is_guest and self._hosts and len(self._hosts) > 1:
            self._hosts = None  # Other members may know less, and discovery needs all to take part.
        self._has_noted_error = False
        self._noted_store_state: Arguments | None = None
        self._memory: int | None = None
        self._transport: Transport | None = None
        self._connect_later: Callable[[], None] | None = None
        self._meeting: Meeting | None = None

    @property
    def engine_name(self) -> str:
        """What moves the group's bytes, for messages."""
        if not self._hosts or len(self._hosts) == 1:
            return "shm"
        return "gloo" if len(self._hosts) == self._group.size else "shm and gloo"

    @property
    def _failed_after_forming_elsewhere(self) -> bool:
        early = self._group.early_verdict
        return early is not None and early.has_formed_elsewhere

    def run(self, creation: _native.Entry, memory: int | None, timeout_ns: int) -> None:
        """Waits for all members, unless they share `memory` already. `creation` is the wait's record."""
        self._creation = creation
        self._timeout_ns = timeout_ns
        self._memory = memory
        try:
            world_size = self._context.info.world_size
            self._claims.claim(self._store, self._group.membership, world_size, timeout_ns / 1e9, self._wait)
            if memory is None and self._hosts is None:
                self._find_hosts()
            if self._memory is None and self._hosts:
                self._connect(self._hosts)
        except SupersededError:
            time.sleep(_SUPERSEDED_LEAVE_DELAY)
            raise
        except GaveUpError:
            if not self._failed_after_forming_elsewhere:
                raise
        finally:
            del self._creation  # It would keep the ledger mapped.
            self._group.creation_needs_verdict = False

    def _find_hosts(self) -> None:
        """Tries two things at once, of which only one can end: a local meeting of all, and host discovery."""
        group = self._group
        directory = self._directory

        answered_at = time.monotonic()

        def discover(sleep: Sleep) -> bool:
            def sleep_between_requests(seconds: float) -> None:
                nonlocal answered_at
                answered_at = time.monotonic() + seconds
                sleep(seconds)

            sleep(_DISCOVERY_DELAY)
            return directory.discover(self._store, group.membership.key, group.size, sleep_between_requests)

        with contextlib.closing(BackgroundTask(discover)) as discovery:
            meeting = self._open_meeting("group", list(range(group.size)))

            def are_hosts_known() -> bool:
                # Read first, so that an error never outweighs a meeting that was complete.
                error = discovery.error
                if discovery.result or self._has_met(meeting):
                    return True
                if isinstance(error, ValueError | SupersededError):
                    raise error
                if error and directory.host_of_rank:  # On one host, the store is not needed.
                    self._note_error(NO_STORE, error)
                if not error:
                    self._note_store_state(time.monotonic() - answered_at)
                return False

            self._wait(
                are_hosts_known, lambda seconds: meeting.pause(min(seconds, _DISCOVERY_CHECK_INTERVAL))
            )
        if self._memory is None:
            self._hosts = directory.hosts_of(group.membership.members)

    def _connect(self, hosts: list[list[int]]) -> None:
        group = self._group
        local_ranks = next(ranks for ranks in hosts if group.rank in ranks)
        if len(hosts) == 1 or len(local_ranks) > 1:
            meeting = self._open_meeting("group" if len(hosts) == 1 else "host's part of", local_ranks)
            self._wait(partial(self._has_met, meeting), meeting.pause)
        if len(hosts) > 1:
            self._connect_hosts()

    def _connect_hosts(self) -> None:
        membership = self._group.membership
        transport = Transport(self._group.rank, membership.members)
        connecting = Connecting(transport, self._store, membership.key, self._directory.address)
        if self._connects_on_demand:
            self._transport = transport
            self._connect_later = connecting.finish_within_a_call
            return

        def is_connected() -> bool:
            if isinstance(task.error, SupersededError):
                raise task.error
            if task.error:
                self._note_error(connecting.failed_step, task.error)
            return bool(task.result)

        with contextlib.closing(connecting.start()) as task:
            try:
                self._wait(is_connected, task.pause)
            except BaseException:
                transport.disconnect()  # Before the task is joined, since this ends its waits in Gloo.
                raise
        self._transport = transport

    def _open_meeting(self, purpose: str, ranks: list[int]) -> Meeting:
        self.close_meeting()
        address = self._context.address(f"{purpose} {self._group.membership.key}")
        is_first = self._group.rank == ranks[0]
        meeting = self._meeting = Meeting(address, self._context.me, len(ranks), hosting=is_first)
        return meeting

    def _has_met(self, meeting: Meeting) -> bool:
        met = meeting.poll()
        if met is None:
            return False
        self._memory, peers = met
        self._context.peers.update((peer.rank, peer) for peer in peers)
        if len(peers) > _native.MAX_RANKS:
            raise ArgumentError(
                f"hangless: a group can have up to {_native.MAX_RANKS} ranks a host, not {len(peers)}"
            )
        return True

    def _note_store_state(self, silent_for: float) -> None:
        """Notes whether rank 0's store answers, which says whose fault it is if several ranks are missing."""
        is_first_group = self._store.may_be_stale
        if not (is_first_group and self._store.is_served_by_rank_0):
            return
        is_silent = silent_for > max(_MIN_STORE_SILENCE, self._timeout_ns / 1e9 * _STORE_SILENCE_SHARE)
        state = STORE_IS_SILENT if is_silent else STORE_ANSWERS
        if state != self._noted_store_state:
            self._noted_store_state = state
            self._context.ledger.note(Described(self._creation.id, state))

    def _note_error(self, what: str, error: Exception) -> None:
        """Notes an error as evidence, and does not raise it. Most likely a rank has gone, and is at fault."""
        if not self._has_noted_error:
            self._has_noted_error = True
            self._context.ledger.note(Broken(self._creation.id, sanitize(f"{what}: {error_summary(error)}")))
            self._context.alarm()

    def _wait(self, is_done: Callable[[], bool], pause: Callable[[float], None]) -> None:
        """Waits until `is_done`. Raises GaveUpError once the group has a verdict or is closed."""
        group = self._group
        interval = _MIN_CHECK_INTERVAL
        has_asked = False
        while group.phase is not Phase.CLOSED:
            # Both are read before the check. A step that was done when the verdict came then still counts,
            # and the record never says that this rank was blocked at a later time than it really was.
            checked_at = time.monotonic_ns()
            early_verdict = group.early_verdict
            if is_done():
                self._creation.moved()
                return
            if early_verdict:
                break
            waited_ns, _ = self._creation.blocked(checked_at)
            group.creation_needs_verdict = waited_ns >= self._timeout_ns or self._has_noted_error
            if interval == _MAX_CHECK_INTERVAL and not has_asked:  # A member may be gone already.
                has_asked = True
                self._context.alarm()
            pause(interval)
            interval = min(2 * interval, _MAX_CHECK_INTERVAL)
        raise GaveUpError

    def engine(self, context: CommContext) -> CpuEngine:
        """The engine for the hosts that were found, on the memory and connections that were made."""
        rank = context.rank
        if self._failed_after_forming_elsewhere:
            return CpuEngine(FailedComm(context), rank, context.size)
        if self._transport is None or self._hosts is None:
            assert self._memory is not None
            return CpuEngine(_shm.open_shared(self._memory, context), rank, context.size)
        local = None
        if self._memory is not None:
            local_ranks = next(ranks for ranks in self._hosts if rank in ranks)
            local_context = context._replace(rank=local_ranks.index(rank), size=len(local_ranks))
            local = _shm.open_unrecorded(self._memory, local_context)
        comm = MultihostComm(context, self._transport, self._hosts, local, self._connect_later)
        return CpuEngine(comm, rank, context.size)

    def close_meeting(self) -> None:
        meeting, self._meeting = self._meeting, None
        if meeting:
            meeting.close()

    def close(self) -> None:
        """Lets go of what forming needed. The engine has mapped the memory, and holds the transport."""
        self.close_meeting()
        self._transport = None
        memory, self._memory = self._memory, None
        if memory is not None:
            os.close(memory)
