"""One rank's part in a job: its ledger, its watchdog and its groups."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import logging
import math
import os
import socket
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta

from msgspec.structs import replace

from hangless import _native
from hangless._options import Options, Settings
from hangless.compat import _cuda
from hangless.engines.nccl._polling import StreamCall
from hangless.group._draining import Drainer
from hangless.group._futures import Completer
from hangless.group._group import Group
from hangless.group.cuda._async_errors import AsyncErrors
from hangless.group.cuda._group import CudaGroup
from hangless.group.rendezvous._hosts import HostDirectory
from hangless.group.rendezvous._store import RendezvousStore
from hangless.monitor import _protocol as protocol
from hangless.rank import _launcher
from hangless.rank._call_sites import CallSites
from hangless.rank._errors import describe
from hangless.rank._storage import open_storage
from hangless.rank._watchdog import Watchdog
from hangless.rank.process import _hooks
from hangless.record import _folders as folders
from hangless.record import _layout as layout
from hangless.record import _notes as notes
from hangless.record._frames import library_folders, sanitize
from hangless.record._snapshot import CUDA_PART, Departure, Grace, Membership
from hangless.system._addresses import local_address
from hangless.system._procfs import status_of

_THREAD_PATIENCE = 3.0


def _finite(seconds: float | None) -> float | None:
    return None if seconds is None or math.isinf(seconds) else seconds


class Job:
    def __init__(
        self,
        name: str,
        secret: str,
        rank: int,
        world_size: int,
        settings: Settings,
        board: RendezvousStore,
        peers: Sequence[protocol.Peer] = (),
    ) -> None:
        status = status_of(os.getpid())
        if status is None:
            raise OSError("hangless needs /proc to watch the ranks' processes")
        identity = notes.Identity(
            name, rank, world_size, settings.host_id or socket.gethostname(), os.getpid(), status.started,
            settings.buffer_size, settings.heartbeat_timeout, library_folders(),
        )  # fmt: skip
        self.ledger, self.folder, report_folder, self.storage_warning = open_storage(settings.dir, identity)
        self.info = protocol.JobInfo(
            name,
            world_size,
            str(self.folder) if self.folder else None,
            str(report_folder) if report_folder else None,
            quiet=not logging.getLogger("hangless").isEnabledFor(logging.WARNING),
            launcher_speaks=_launcher.is_watching(),
        )
        _launcher.record_arrival(name, self.info.ledger_folder, self.info.report_folder, rank)
        self.rank = rank
        self.settings = settings
        self.me = protocol.Peer(rank, identity.pid, identity.started, self.ledger.fd)
        self.peers = {peer.rank: peer for peer in (*peers, self.me)}
        self.board = board
        self.directory = HostDirectory(self)
        self.arming = AsyncErrors()
        self.stream_holders: dict[int, StreamCall] = {}
        self.ending_gpus: list[CudaGroup] = []
        self.has_gpus = _cuda.has_gpus()
        self.drainer = Drainer()
        self.dead: set[int] = set()
        self.ends_with_last_group = True
        self.had_verdict = self.forked = self.closed = self.is_guest = False
        self.sites = CallSites(self.ledger)
        self.completer = Completer()
        self.alarm_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._secret = secret
        self._groups: list[Group] = []
        self._numbers = itertools.count(1)
        self._uses: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self.watchdog = Watchdog(self, _hooks.stack_dump)
        _hooks.enter(self)
        self.watchdog.start()

    def address(self, purpose: str) -> str:
        return local_address(self._secret, purpose)

    def open_groups(self) -> list[Group]:
        return list(self._groups)

    def alarm(self) -> None:
        """Wakes the watchdog, which has the diagnosis take a look."""
        with self.ledger.lock:
            if self.alarm_fd >= 0:
                os.eventfd_write(self.alarm_fd, 1)

    def _membership(self, name: str, members: Sequence[int]) -> Membership:
        use = 0
        if not name.isdecimal():
            use = self._uses[name, tuple(members)]
            self._uses[name, tuple(members)] += 1
        digest = hashlib.blake2b(repr(list(members)).encode(), digest_size=6).hexdigest()
        return Membership(f"{name}/{use}/{digest}", name, tuple(members), site=self.sites.here().site)

    def pass_through(self, name: str, members: Sequence[int]) -> None:
        """Notes a group that leaves this rank out, in case the other ranks think otherwise."""
        self.ledger.note(notes.Joined(next(self._numbers), self._membership(name, members)))

    def add_group(
        self,
        name: str,
        members: Sequence[int],
        description: str,
        timeout: timedelta,
        options: Options,
        settings: Settings,
        board: RendezvousStore | None = None,
    ) -> Group:
        membership = replace(
            self._membership(name, members),
            description=sanitize(description, 200),
            warn_after=_finite(settings.warn_after),
            deadlock_grace=_finite(settings.deadlock_grace),
        )
        index = next(self._numbers)
        group = Group(
            self, index, membership, settings.timeout or timeout, options, settings, board or self.board
        )
        self._groups.append(group)
        self.ledger.note(notes.Joined(index, membership))
        return group

    def add_gpu_part(self, whole: Group, ledger: _native.Ledger) -> CudaGroup | None:
        if not self.has_gpus or (whole.stand_in and whole.stand_in.name != "nccl"):
            return None
        key, name = whole.membership.key, whole.membership.name
        membership = replace(
            whole.membership, key=key + CUDA_PART, name=name + CUDA_PART, description=whole.title
        )
        index = next(self._numbers)
        self.ledger.note(notes.Joined(index, membership))
        gpu = CudaGroup(whole, index, membership)
        gpu.open(ledger)
        self._groups.append(gpu)
        return gpu

    def departure(self, how: str, error: BaseException | None = None) -> Departure:
        raised = error is not None and not isinstance(error, SystemExit)
        failure = describe(error, self.ledger.identity.libraries) if error and raised else None
        site = self.sites.here().site
        return Departure(time.monotonic(), how, None if site.by_torch else site, failure)

    @contextlib.contextmanager
    def grace(self, seconds: float, reason: str) -> Iterator[None]:
        index, grace = next(self._numbers), Grace(seconds, sanitize(reason, 200), time.monotonic())
        self.ledger.note(notes.Graced(index, grace))
        try:
            yield
        finally:
            self.ledger.note(notes.Graced(index, replace(grace, ended_at=time.monotonic())))

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """The monitor ends no rank that is in here."""
        self.ledger.store(layout.PHASE, layout.CLOSING)
        try:
            yield
        finally:
            self.ledger.store(layout.PHASE, layout.RUNNING)

    def forget(self, group: Group, departure: Departure) -> None:
        with self.ledger.lock:
            self._groups.remove(group)
            was_last = not self._groups
        if was_last and self.ends_with_last_group:
            self.close(departure)
        else:
            self.alarm()  # A peer that is still creating the group sees no sign of this.

    def close(self, departure: Departure) -> None:
        with self.ledger.lock:
            if self.closed:
                return
            self.closed = True
        with contextlib.ExitStack() as steps:  # In reverse, and each even if Ctrl-C cuts another short.
            steps.callback(_hooks.leave, self)
            steps.callback(self.watchdog.stop, _THREAD_PATIENCE, self._release)
            steps.callback(self.completer.close, _THREAD_PATIENCE)
            steps.callback(self._await_gpus)
            steps.callback(self.ledger.note, notes.LeftJob(departure))
            for group in self.open_groups():
                steps.callback(group.close, departure)

    def _await_gpus(self) -> None:
        """Only now, when all have begun to end: one group's abort may wait for another's."""
        while self.ending_gpus:
            self.ending_gpus.pop().await_end()

    def _release(self) -> None:
        self._close_alarm()
        self.ledger.close(layout.CLOSED if self.had_verdict else layout.CLOSED_CLEANLY)
        if self.folder:
            folders.remove_if_all_closed_cleanly(self.folder)

    def _close_alarm(self) -> None:
        with self.ledger.lock:
            fd, self.alarm_fd = self.alarm_fd, -1
        if fd >= 0:
            os.close(fd)

    def close_after_fork(self) -> None:
        """Lets go of the parent's descriptors, and tells nobody."""
        self.forked = self.closed = True
        self.ledger.close_after_fork()
        self._close_alarm()
        self.completer.forget()
        self.watchdog.forget()
        for group in self._groups:
            group.close_after_fork()
